// Reads a call's arguments: their values for the launch, and a key that holds all that their checks depend on.
#pragma once
#include <algorithm>

#include "launcher/tensors.h"

constexpr int kMaxArguments = 24, kMaxRank = 5;

// The types of a call's arguments and the layouts of its tensors. Sizes along a token axis are kept relative to the
// first such size, so that batches of any size share a signature. Only 0 and 1 tokens differ, in their checks.
struct Signature {
  char bytes[10 * (kMaxArguments * (6 + 2 * kMaxRank) + 1)];
  int size = 0;
  int64_t tokens = -1;

  // Seven bits to a byte, without leading zeros: Python hashes every byte at every call.
  void add(uint64_t word) {
    for (; word >> 7; word >>= 7) bytes[size++] = word | 0x80;
    bytes[size++] = word;
  }

  // `token_axis` is negative if the tensor has none.
  void add(const TensorLayout& tensor, int token_axis) {
    const bool has_tokens = token_axis >= 0 && token_axis < tensor.rank;
    add(tensor.rank), add(tensor.dtype), add(tensor.device_type), add(tensor.device_index + 1);
    if (has_tokens && tokens < 0) add(std::min<int64_t>(tokens = tensor.sizes[token_axis], 2));
    add(tensor.data ? reinterpret_cast<uintptr_t>(tensor.data) % 16 : 16);
    for (int axis = 0; axis < tensor.rank; ++axis) {
      add(tensor.sizes[axis] - (axis == token_axis ? tokens : 0));
      add(tensor.strides[axis] - (has_tokens && axis < token_axis ? tokens * tensor.strides[token_axis] : 0));
    }
  }
};

// `token_axes` has a digit for each leading argument, or "-", and ends in a zero byte.
class Arguments {
  Signature signature;
  PyObject* others[kMaxArguments];  // neither tensors nor None
  int other_count = 0;
  bool readable = true;

 public:
  int64_t values[1 + kMaxArguments];  // the number of tokens; then each argument's address, or 0 if it is no tensor

  Arguments(const TensorReader& tensors, PyObject* none, const char* token_axes, PyObject* const* objects, int count) {
    for (int i = 0; i < count; ++i) {
      const int token_axis = *token_axes ? *token_axes++ - '0' : -1;
      PyObject *object = objects[i], *type = type_of(object);
      TensorLayout layout;
      values[1 + i] = 0;
      signature.add(object == none ? 0 : type == tensors.type ? 1 : reinterpret_cast<uintptr_t>(type));
      if (object == none) continue;
      if (!tensors.is_tensor_type(type)) {
        others[other_count++] = object;
      } else if (tensors.read_layout(object, layout) && layout.rank <= kMaxRank) {
        signature.add(layout, token_axis);
        values[1 + i] = reinterpret_cast<intptr_t>(layout.data);
      } else {
        readable = false;
      }
    }
    values[0] = signature.tokens;
  }

  bool are_readable() const { return readable; }

  bool are_hashable() const {
    for (int i = 0; i < other_count; ++i) {
      if (PyObject_Hash(others[i]) == -1) return PyErr_Clear(), false;
    }
    return true;
  }

  // Returns the new tuple (signature, *others), or null if a tensor cannot be read.
  PyObject* key() const {
    if (!readable) return nullptr;
    return tuple_of(1 + other_count, [&](int i) {
      return i ? new_reference(others[i - 1]) : PyBytes_FromStringAndSize(signature.bytes, signature.size);
    });
  }
};
