// What the launcher uses of CPython's stable ABI. Declared here, so that one build serves every version of Python
// and needs none of its headers. The interpreter provides the symbols when the library is loaded.
#pragma once
#include <sys/types.h>

extern "C" {

struct PyObject;

struct PyMethodDef {
  const char* name;
  PyObject* (*function)(PyObject* self, PyObject* const* arguments, ssize_t count);
  int flags;
  const char* doc;
};
constexpr int kFastCall = 0x80;  // METH_FASTCALL

void Py_IncRef(PyObject*);
void Py_DecRef(PyObject*);
PyObject* PyBool_FromLong(long);
int PyBytes_AsStringAndSize(PyObject*, char** bytes, ssize_t* size);
PyObject* PyBytes_FromStringAndSize(const char*, ssize_t);
PyObject* PyCFunction_NewEx(PyMethodDef*, PyObject* self, PyObject* module);
void PyErr_Clear();
PyObject* PyErr_Occurred();
void PyErr_SetString(PyObject* type, const char* message);
void PyEval_RestoreThread(void*);
void* PyEval_SaveThread();
long long PyLong_AsLongLong(PyObject*);
void* PyLong_AsVoidPtr(PyObject*);
PyObject* PyLong_FromLongLong(long long);
PyObject* PyObject_CallNoArgs(PyObject*);
PyObject* PyObject_GetAttr(PyObject*, PyObject* name);
ssize_t PyObject_Hash(PyObject*);
PyObject* PyObject_Type(PyObject*);
PyObject* PyTuple_New(ssize_t);
int PyTuple_SetItem(PyObject*, ssize_t, PyObject* stolen);
int PyType_IsSubtype(PyObject*, PyObject*);
PyObject* PyUnicode_InternFromString(const char*);

}
