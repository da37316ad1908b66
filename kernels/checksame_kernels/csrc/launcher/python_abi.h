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
char* PyBytes_AsString(PyObject*);
int PyBytes_AsStringAndSize(PyObject*, char** bytes, ssize_t* size);
PyObject* PyBytes_FromStringAndSize(const char*, ssize_t);
PyObject* PyCFunction_NewEx(PyMethodDef*, PyObject* self, PyObject* module);
PyObject* PyDict_GetItem(PyObject*, PyObject* key);
void PyErr_Clear();
PyObject* PyErr_Occurred();
void PyErr_SetString(PyObject* type, const char* message);
void PyEval_RestoreThread(void*);
void* PyEval_SaveThread();
long long PyLong_AsLongLong(PyObject*);
PyObject* PyLong_FromLongLong(long long);
PyObject* PyObject_CallFunctionObjArgs(PyObject* function, ...);
ssize_t PyObject_Hash(PyObject*);
int PyObject_IsTrue(PyObject*);
PyObject* PyObject_Type(PyObject*);
PyObject* PyTuple_New(ssize_t);
int PyTuple_SetItem(PyObject*, ssize_t, PyObject* stolen);
int PyType_IsSubtype(PyObject*, PyObject*);

}

// `object` may be null.
inline PyObject* new_reference(PyObject* object) {
  Py_IncRef(object);
  return object;
}

// Borrowed: the object keeps its type alive.
inline PyObject* type_of(PyObject* object) {
  PyObject* type = PyObject_Type(object);
  Py_DecRef(type);
  return type;
}

// A new tuple, which takes over the references that `item(i)` returns.
template <class Item>
PyObject* tuple_of(int size, Item item) {
  PyObject* tuple = PyTuple_New(size);
  for (int i = 0; i < size; ++i) PyTuple_SetItem(tuple, i, item(i));
  return tuple;
}
