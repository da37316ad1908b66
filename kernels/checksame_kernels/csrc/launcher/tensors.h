// Reads tensors and the current stream through libtorch's stable C interface (aoti_torch_*), which needs no headers.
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
  template <class Result>
  using Getter = int32_t (*)(void* handle, Result* result);

  Getter<int64_t> get_dim;
  Getter<int64_t*> get_sizes, get_strides;
  Getter<int32_t> get_dtype, get_device_type, get_device_index;
  Getter<void*> get_data_ptr;
  int32_t (*get_stream)(int32_t device, void** stream);
  int handle_offset;

  // A handle points to the at::Tensor within the Python object.
  void* handle_of(PyObject* tensor) const { return reinterpret_cast<char*>(tensor) + handle_offset; }

 public:
  PyObject* type;

  // `path` names a loaded library that links to libtorch.
  bool open(const char* path, PyObject* tensor_type, int offset) {
    void* torch = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    type = tensor_type, handle_offset = offset;
    look_up(torch, "aoti_torch_get_current_cuda_stream", get_stream);  // absent from a torch for CPUs
    return look_up(torch, "aoti_torch_get_dim", get_dim) && look_up(torch, "aoti_torch_get_sizes", get_sizes) &&
           look_up(torch, "aoti_torch_get_strides", get_strides) && look_up(torch, "aoti_torch_get_dtype", get_dtype) &&
           look_up(torch, "aoti_torch_get_device_type", get_device_type) &&
           look_up(torch, "aoti_torch_get_device_index", get_device_index) &&
           look_up(torch, "aoti_torch_get_data_ptr", get_data_ptr);
  }

  bool is_tensor_type(PyObject* other) const { return other == type || PyType_IsSubtype(other, type); }

  bool read_stream(int device, void*& stream) const { return get_stream && !get_stream(device, &stream); }

  // Both return false for a tensor without plain storage, such as a sparse one.
  bool read_address(PyObject* tensor, void*& data) const { return !get_data_ptr(handle_of(tensor), &data); }

  bool read_layout(PyObject* tensor, TensorLayout& layout) const {
    void* handle = handle_of(tensor);
    return !(get_data_ptr(handle, &layout.data) || get_dim(handle, &layout.rank) || get_sizes(handle, &layout.sizes) ||
             get_strides(handle, &layout.strides) || get_dtype(handle, &layout.dtype) ||
             get_device_type(handle, &layout.device_type) || get_device_index(handle, &layout.device_index));
  }
};
