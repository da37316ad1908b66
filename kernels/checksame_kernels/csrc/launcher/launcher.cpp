// The compiled part of a call, as Python functions; see runtime/launch.py.
//
// `describe` reduces a call's arguments to a key that holds all that their checks depend on. Python runs the checks
// once for each key and keeps a Recipe. `launch` fills the recipe in with this call's addresses, and launches it.
#include <mutex>

#include "launcher/driver.h"

namespace {

constexpr int kMaxArguments = 24, kMaxRank = 5;

TensorReader tensors;
PyObject *none, *launch_error;

PyObject* new_reference(PyObject* object) {
  Py_IncRef(object);
  return object;
}

// Borrowed: the object keeps its type alive.
PyObject* type_of(PyObject* object) {
  PyObject* type = PyObject_Type(object);
  Py_DecRef(type);
  return type;
}

// Takes over both references.
PyObject* pair(PyObject* first, PyObject* second) {
  PyObject* tuple = PyTuple_New(2);
  PyTuple_SetItem(tuple, 0, first), PyTuple_SetItem(tuple, 1, second);
  return tuple;
}

PyObject* raise(const std::string& message) {
  PyErr_SetString(launch_error, message.c_str());
  return nullptr;
}

// The types of a call's arguments and the layouts of its tensors. Sizes along a token axis are kept relative to the
// first such size, so that batches of any size share a signature. Only 0 and 1 tokens differ, in their checks.
struct Signature {
  int64_t words[kMaxArguments * (5 + 2 * kMaxRank) + 1];
  int count = 0;
  int64_t tokens = -1;

  void add(int64_t word) { words[count++] = word; }

  // `token_axis` is negative if the tensor has none.
  void add(const TensorLayout& tensor, int token_axis) {
    const bool has_tokens = token_axis >= 0 && token_axis < tensor.rank;
    if (has_tokens && tokens < 0) add(std::min<int64_t>(tokens = tensor.sizes[token_axis], 2));
    add(tensor.rank), add(tensor.dtype), add(tensor.device_type << 16 | (tensor.device_index & 0xffff));
    add(tensor.data ? reinterpret_cast<intptr_t>(tensor.data) % 16 : -1);
    for (int axis = 0; axis < tensor.rank; ++axis) {
      add(tensor.sizes[axis] - (axis == token_axis ? tokens : 0));
      add(tensor.strides[axis] - (has_tokens && axis < token_axis ? tokens * tensor.strides[token_axis] : 0));
    }
  }
};

// describe(token_axes: bytes, *arguments) -> (key, tokens). `token_axes` has a digit for each leading argument, or
// "-". The key is (signature, *arguments that are no tensors), or None if one cannot be hashed or read.
PyObject* describe(PyObject*, PyObject* const* arguments, ssize_t count) {
  char* axes;
  ssize_t axis_count;
  if (count < 1 || count > 1 + kMaxArguments) return raise("describe: wrong number of arguments");
  if (PyBytes_AsStringAndSize(arguments[0], &axes, &axis_count)) return nullptr;
  Signature signature;
  PyObject* others[kMaxArguments];
  int other_count = 0;
  bool usable = true;
  for (ssize_t i = 0; i < count - 1; ++i) {
    PyObject *argument = arguments[i + 1], *type = type_of(argument);
    TensorLayout layout;
    signature.add(reinterpret_cast<intptr_t>(type));
    if (argument == none) continue;
    if (!tensors.is_tensor_type(type)) {
      others[other_count++] = argument;
      if (PyObject_Hash(argument) == -1) PyErr_Clear(), usable = false;
    } else if (tensors.read_layout(argument, layout) && layout.rank <= kMaxRank) {
      signature.add(layout, i < axis_count ? axes[i] - '0' : -1);
    } else {
      usable = false;
    }
  }
  if (!usable) return pair(new_reference(none), PyLong_FromLongLong(signature.tokens));
  PyObject* key = PyTuple_New(1 + other_count);
  PyTuple_SetItem(key, 0, PyBytes_FromStringAndSize(reinterpret_cast<char*>(signature.words), 8 * signature.count));
  for (int i = 0; i < other_count; ++i) PyTuple_SetItem(key, 1 + i, new_reference(others[i]));
  return pair(key, PyLong_FromLongLong(signature.tokens));
}

std::string emulate(const Recipe& recipe, int blocks, const char* params) {
  static std::mutex mutex;  // the emulator keeps its state in globals
  const std::lock_guard<std::mutex> lock(mutex);
  const char* failure = reinterpret_cast<const char* (*)(int, const void*)>(recipe.function)(blocks, params);
  return failure ? std::string("the emulated kernel ") + recipe.name + " failed: " + failure : "";
}

// Returns why the launch failed, or an empty string.
std::string launch_recipe(const Recipe& recipe, const int64_t* values, void* stream) {
  const int64_t blocks = values[recipe.blocks_argument];
  if (!blocks) return {};
  alignas(TensorMap) char params[sizeof(recipe.params)];
  memcpy(params, recipe.params, recipe.params_bytes);
  for (int i = 0; i < recipe.binding_count; ++i) {
    const auto [offset, bytes, argument] = recipe.bindings[i];
    if (bytes == 8) *reinterpret_cast<int64_t*>(params + offset) += values[argument];
    else *reinterpret_cast<int32_t*>(params + offset) += values[argument];
  }
  return recipe.context ? Driver::get().launch(recipe, blocks, params, stream) : emulate(recipe, blocks, params);
}

// Calls `current_stream()`, which returns a CUstream as an integer.
bool ask_stream(PyObject* current_stream, void*& stream) {
  PyObject* number = PyObject_CallNoArgs(current_stream);
  stream = number ? PyLong_AsVoidPtr(number) : nullptr;
  Py_DecRef(number);
  return !PyErr_Occurred();
}

// launch(recipes: bytes, current_stream, *arguments). An argument is a tensor, an integer, or None for 0.
PyObject* launch(PyObject*, PyObject* const* arguments, ssize_t count) {
  char* recipes;
  ssize_t recipe_bytes;
  int64_t values[kMaxArguments] = {};
  if (count < 2 || count > 2 + kMaxArguments) return raise("launch: wrong number of arguments");
  if (PyBytes_AsStringAndSize(arguments[0], &recipes, &recipe_bytes)) return nullptr;
  for (ssize_t i = 0; i < count - 2; ++i) {
    PyObject* argument = arguments[i + 2];
    void* address;
    if (argument == none) continue;
    if (!tensors.is_tensor_type(type_of(argument))) values[i] = PyLong_AsLongLong(argument);
    else if (tensors.read_address(argument, address)) values[i] = reinterpret_cast<intptr_t>(address);
    else return raise("a tensor has no storage that a kernel could use");
    if (values[i] == -1 && PyErr_Occurred()) return nullptr;
  }
  void* stream;
  if (!ask_stream(arguments[1], stream)) return nullptr;

  std::string failure;
  void* thread = PyEval_SaveThread();  // a launch blocks while the device's queue is full
  for (ssize_t at = 0; at < recipe_bytes && failure.empty(); at += sizeof(Recipe)) {
    failure = launch_recipe(*reinterpret_cast<const Recipe*>(recipes + at), values, stream);
  }
  PyEval_RestoreThread(thread);
  return failure.empty() ? new_reference(none) : raise(failure);
}

// is_capturing(current_stream) -> bool
PyObject* is_capturing(PyObject*, PyObject* const* arguments, ssize_t count) {
  void* stream;
  if (count != 1) return raise("is_capturing: wrong number of arguments");
  return ask_stream(arguments[0], stream) ? PyBool_FromLong(Driver::get().is_capturing(stream)) : nullptr;
}

PyMethodDef functions[] = {{"describe", describe, kFastCall}, {"launch", launch, kFastCall}, {"is_capturing", is_capturing, kFastCall}};

}  // namespace

// Returns the three functions. Call it with the GIL held, and with objects that live as long as the process.
extern "C" __attribute__((visibility("default"))) PyObject* open_launcher(const char* torch_library, PyObject* tensor_type,
                                                                          PyObject* none_object, PyObject* error_type) {
  none = none_object, launch_error = error_type;
  if (!tensors.open(torch_library, tensor_type)) return raise("this torch lacks the C interface aoti_torch_*: install torch 2.4 or later");
  PyObject* tuple = PyTuple_New(3);
  for (int i = 0; i < 3; ++i) PyTuple_SetItem(tuple, i, PyCFunction_NewEx(&functions[i], nullptr, nullptr));
  return tuple;
}
