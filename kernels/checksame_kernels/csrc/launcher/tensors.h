// Reads a torch tensor's layout through libtorch's stable C interface (aoti_torch_*), which needs none of its headers.
#pragma once
#include <dlfcn.h>
#include <stdint.h>

#include "launcher/python_abi.h"

// Sets `function` to the symbol `name` of the library, and returns whether it was there.
template <class Function>
bool look_up(void* library, const char* name, Function& function) {
  return library && (function = reinterpret_cast<Function>(dlsym(library, name)));
}

struct TensorLayout {
  int64_t rank, *sizes, *strides;
  int32_t dtype, device_type, device_index;
  void* data;
};

class TensorReader {
  // A handle points to an at::Tensor, which is one pointer to a TensorImpl. Python has that as `tensor._cdata`.
  template <class Result>
  using Getter = int32_t (*)(void** handle, Result* result);

  Getter<int64_t> get_dim;
  Getter<int64_t*> get_sizes, get_strides;
  Getter<int32_t> get_dtype, get_device_type, get_device_index;
  Getter<void*> get_data_ptr;
  PyObject *tensor_type, *cdata;

  void* implementation(PyObject* tensor) const {
    PyObject* number = PyObject_GetAttr(tensor, cdata);
    void* address = number ? PyLong_AsVoidPtr(number) : nullptr;
    Py_DecRef(number);
    if (!address) PyErr_Clear();
    return address;
  }

 public:
  // `path` names a loaded library that links to libtorch.
  bool open(const char* path, PyObject* type) {
    void* torch = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    tensor_type = type, cdata = PyUnicode_InternFromString("_cdata");
    return look_up(torch, "aoti_torch_get_dim", get_dim) && look_up(torch, "aoti_torch_get_sizes", get_sizes) &&
           look_up(torch, "aoti_torch_get_strides", get_strides) && look_up(torch, "aoti_torch_get_dtype", get_dtype) &&
           look_up(torch, "aoti_torch_get_device_type", get_device_type) &&
           look_up(torch, "aoti_torch_get_device_index", get_device_index) &&
           look_up(torch, "aoti_torch_get_data_ptr", get_data_ptr);
  }

  bool is_tensor_type(PyObject* type) const { return type == tensor_type || PyType_IsSubtype(type, tensor_type); }

  // Both return false for a tensor without plain storage, such as a sparse one.
  bool read_address(PyObject* tensor, void*& data) const {
    void* impl = implementation(tensor);
    return impl && !get_data_ptr(&impl, &data);
  }

  bool read_layout(PyObject* tensor, TensorLayout& layout) const {
    void* impl = implementation(tensor);
    return impl && !(get_data_ptr(&impl, &layout.data) || get_dim(&impl, &layout.rank) ||
                     get_sizes(&impl, &layout.sizes) || get_strides(&impl, &layout.strides) ||
                     get_dtype(&impl, &layout.dtype) || get_device_type(&impl, &layout.device_type) ||
                     get_device_index(&impl, &layout.device_index));
  }
};
