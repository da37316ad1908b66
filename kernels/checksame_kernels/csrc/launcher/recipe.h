// A kernel launch that Python has prepared once, and that the launcher repeats with new tensors.
// runtime/params.py declares the same structs, and the build checks them.
#pragma once
#include <stdint.h>

// Adds one argument of the call (a tensor's address, or an integer) to a field of the kernel's parameters.
struct Binding {
  int32_t offset, bytes;  // of the field
  int32_t argument;
};

struct Recipe {
  void* function;  // a CUfunction, or the emulator's entry point
  void* context;   // a CUcontext; null for the emulator
  int32_t device, threads, shared_bytes;
  int32_t overlapping;      // programmatic dependent launch: it may start before the previous kernel has ended
  int32_t blocks_argument;  // which argument gives the size of the grid; with 0 blocks nothing is launched
  int32_t binding_count, map_count, params_bytes;
  Binding bindings[40];
  int32_t map_offsets[4];  // of the TensorMaps to encode, once the bindings are applied
  char name[32];
  uint8_t params[1024];
};
