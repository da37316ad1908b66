// The compiled part of a call, as Python functions; see runtime/launch.py.
//
// `describe` reduces a call's arguments to a key that holds all that their checks depend on. Python runs the checks
// once for each key and keeps the kernels' recipes. `launch` fills those in with this call's addresses, and launches
// them. `call` does it all in one step, where nothing else has to happen in between.
#include <mutex>

#include "launcher/arguments.h"
#include "launcher/driver.h"

namespace {

constexpr char kNoStorage[] = "a tensor has no storage that a kernel could use";

TensorReader tensors;
PyObject *none, *launch_error;
PyObject* recorded;  // recorded(recipes, values) -> whether an emulated graph has taken the launch

// Releases a new reference at the end of its scope.
struct Owned {
  PyObject* object;
  ~Owned() { Py_DecRef(object); }
};

PyObject* raise(const std::string& message) {
  PyErr_SetString(launch_error, message.c_str());
  return nullptr;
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

// `recipes` is a bytes object that holds any number of them, all for one device.
PyObject* launch_all(PyObject* recipes, const int64_t* values, int count) {
  char* bytes;
  ssize_t size;
  if (PyBytes_AsStringAndSize(recipes, &bytes, &size)) return nullptr;
  const Recipe *first = reinterpret_cast<const Recipe*>(bytes), *end = first + size / sizeof(Recipe);
  if (first == end) return new_reference(none);
  void* stream = nullptr;
  if (!first->context) {
    const Owned numbers = {tuple_of(count, [&](int i) { return PyLong_FromLongLong(values[i]); })};
    const Owned taken = {PyObject_CallFunctionObjArgs(recorded, recipes, numbers.object, nullptr)};
    if (!taken.object) return nullptr;
    if (PyObject_IsTrue(taken.object)) return new_reference(none);
  } else if (!tensors.read_stream(first->device, stream)) {
    return raise("torch has no current stream for the device");
  }

  std::string failure;
  void* thread = PyEval_SaveThread();  // a launch blocks while the device's queue is full
  for (const Recipe* recipe = first; recipe != end && failure.empty(); ++recipe) failure = launch_recipe(*recipe, values, stream);
  PyEval_RestoreThread(thread);
  return failure.empty() ? new_reference(none) : raise(failure);
}

// describe(token_axes: bytes, *arguments) -> (key, tokens). The key is None if an argument cannot be hashed or read.
PyObject* describe(PyObject*, PyObject* const* objects, ssize_t count) {
  if (count < 1 || count > 1 + kMaxArguments) return raise("describe: wrong number of arguments");
  const char* token_axes = PyBytes_AsString(objects[0]);
  if (!token_axes) return nullptr;
  const Arguments arguments(tensors, none, token_axes, objects + 1, count - 1);
  PyObject *key = arguments.are_hashable() ? arguments.key() : nullptr, *tokens = PyLong_FromLongLong(arguments.values[0]);
  return tuple_of(2, [&](int i) { return i ? tokens : key ? key : new_reference(none); });
}

// launch(recipes: bytes, *arguments). An argument is a tensor, an integer, or None for 0.
PyObject* launch(PyObject*, PyObject* const* objects, ssize_t count) {
  int64_t values[kMaxArguments] = {};
  if (count < 1 || count > 1 + kMaxArguments) return raise("launch: wrong number of arguments");
  for (ssize_t i = 0; i < count - 1; ++i) {
    PyObject* argument = objects[i + 1];
    void* address;
    if (argument == none) continue;
    if (!tensors.is_tensor_type(type_of(argument))) values[i] = PyLong_AsLongLong(argument);
    else if (tensors.read_address(argument, address)) values[i] = reinterpret_cast<intptr_t>(address);
    else return raise(kNoStorage);
    if (values[i] == -1 && PyErr_Occurred()) return nullptr;
  }
  return launch_all(objects[0], values, count - 1);
}

// call(prepared: dict, token_axes: bytes, *arguments) launches `prepared[key]` on the tokens and the arguments.
// For a key that is not there, it gets the recipes from `prepared(key, arguments)`.
PyObject* call(PyObject*, PyObject* const* objects, ssize_t count) {
  if (count < 2 || count > 2 + kMaxArguments) return raise("call: wrong number of arguments");
  const char* token_axes = PyBytes_AsString(objects[1]);
  if (!token_axes) return nullptr;
  const Arguments arguments(tensors, none, token_axes, objects + 2, count - 2);
  const Owned key = {arguments.key()};
  Owned recipes = {new_reference(key.object ? PyDict_GetItem(objects[0], key.object) : nullptr)};  // never raises
  if (!recipes.object) {
    const Owned given = {tuple_of(count - 2, [&](int i) { return new_reference(objects[2 + i]); })};
    PyObject* usable_key = key.object && arguments.are_hashable() ? key.object : none;
    recipes.object = PyObject_CallFunctionObjArgs(objects[0], usable_key, given.object, nullptr);
    if (!recipes.object) return nullptr;
    if (!arguments.are_readable()) return raise(kNoStorage);
  }
  return launch_all(recipes.object, arguments.values, count - 1);
}

// is_capturing(device: int) -> whether a graph is capturing that GPU's current stream
PyObject* is_capturing(PyObject*, PyObject* const* objects, ssize_t count) {
  void* stream;
  if (count != 1) return raise("is_capturing: wrong number of arguments");
  if (!tensors.read_stream(PyLong_AsLongLong(objects[0]), stream)) return raise("torch has no current stream for the device");
  return PyBool_FromLong(Driver::get().is_capturing(stream));
}

PyMethodDef functions[] = {{"describe", describe, kFastCall},
                           {"launch", launch, kFastCall},
                           {"call", call, kFastCall},
                           {"is_capturing", is_capturing, kFastCall}};

}  // namespace

// Returns the functions. Call it with the GIL held, and with objects that live as long as the process.
extern "C" __attribute__((visibility("default"))) PyObject* open_launcher(const char* torch_library, int handle_offset,
                                                                          PyObject* tensor_type, PyObject* none_object,
                                                                          PyObject* error_type, PyObject* recorder) {
  none = none_object, launch_error = error_type, recorded = recorder;
  if (!tensors.open(torch_library, tensor_type, handle_offset)) {
    return raise("this torch lacks the C interface aoti_torch_*: install torch 2.4 or later");
  }
  return tuple_of(std::size(functions), [](int i) { return PyCFunction_NewEx(&functions[i], nullptr, nullptr); });
}
