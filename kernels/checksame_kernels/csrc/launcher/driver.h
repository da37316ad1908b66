// Launches a kernel through the CUDA driver. The driver is opened at first use, so the build needs no CUDA toolkit.
#pragma once
#include <string.h>

#include <algorithm>
#include <string>

#include "launcher/recipe.h"
#include "launcher/tensors.h"
#include "sm90/params.h"

class Driver {
  struct LaunchAttribute {  // CUlaunchAttribute
    uint64_t id, value[8];
  };
  struct LaunchConfig {  // CUlaunchConfig
    unsigned grid[3], block[3], shared_bytes;
    void* stream;
    const LaunchAttribute* attributes;
    unsigned attribute_count;
  };
  static constexpr LaunchAttribute kProgrammaticStreamSerialization = {6, {1}};
  static constexpr int kUint16 = 1, kNoInterleave = 0, kSwizzle128 = 3, kPromoteL2By128 = 2, kZeroFill = 0;

  int (*cuGetErrorString)(int, const char**);
  int (*cuCtxGetCurrent)(void**);
  int (*cuCtxPushCurrent)(void*);
  int (*cuCtxPopCurrent)(void**);
  int (*cuStreamIsCapturing)(void*, int*);
  int (*cuLaunchKernelEx)(const LaunchConfig*, void*, void**, void**);
  int (*cuTensorMapEncodeTiled)(void*, int, unsigned, void*, const uint64_t*, const uint64_t*, const uint32_t*,
                                const uint32_t*, int, int, int, int);
  bool opened;

  Driver() {
    void* cuda = dlopen("libcuda.so.1", RTLD_LAZY);
    look_up(cuda, "cuTensorMapEncodeTiled", cuTensorMapEncodeTiled);  // absent before CUDA 12, as is sm_90a
    opened = look_up(cuda, "cuGetErrorString", cuGetErrorString) && look_up(cuda, "cuCtxGetCurrent", cuCtxGetCurrent) &&
             look_up(cuda, "cuCtxPushCurrent_v2", cuCtxPushCurrent) && look_up(cuda, "cuCtxPopCurrent_v2", cuCtxPopCurrent) &&
             look_up(cuda, "cuStreamIsCapturing", cuStreamIsCapturing) && look_up(cuda, "cuLaunchKernelEx", cuLaunchKernelEx);
  }

  std::string failure(const char* function, int status) const {
    if (!status) return {};
    const char* reason = nullptr;
    cuGetErrorString(status, &reason);
    return function + (" failed with CUDA error " + std::to_string(status)) + ": " + (reason ? reason : "");
  }

  // Replaces the geometry in `map` by the CUtensorMap that describes it.
  int encode(TensorMap& map) const {
    const TensorMap geometry = map;
    uint64_t sizes[5] = {static_cast<uint64_t>(geometry.channels)}, strides[4];
    uint32_t box[5] = {kBoxChannels};
    const uint32_t element_strides[5] = {1, 1, 1, 1, 1};
    for (int i = 0; i < geometry.axis_count; ++i) {
      const MapAxis& axis = geometry.axes[i];
      sizes[i + 1] = std::max<int64_t>(axis.size, 1), strides[i] = axis.size > 1 ? axis.stride : 16, box[i + 1] = axis.box;
    }
    void* address = reinterpret_cast<void*>(geometry.address ? geometry.address : geometry.spare_address);
    const int status = cuTensorMapEncodeTiled(&map, kUint16, geometry.axis_count + 1, address, sizes, strides, box,
                                              element_strides, kNoInterleave, kSwizzle128, kPromoteL2By128, kZeroFill);
    map.channels &= ~(int64_t{1} << 21);  // the driver may set this bit of the second word; it only suits a dense tensor
    return status;
  }

  std::string launch_in_context(const Recipe& recipe, unsigned blocks, char* params, void* stream) const {
    for (int i = 0; i < recipe.map_count; ++i) {
      const int status = encode(*reinterpret_cast<TensorMap*>(params + recipe.map_offsets[i]));
      if (status) return failure("cuTensorMapEncodeTiled", status);
    }
    const unsigned threads = recipe.threads, shared_bytes = recipe.shared_bytes, attributes = recipe.overlapping;
    const LaunchConfig config = {{blocks, 1, 1}, {threads, 1, 1}, shared_bytes, stream, &kProgrammaticStreamSerialization, attributes};
    void* arguments[] = {params};
    return failure("cuLaunchKernelEx", cuLaunchKernelEx(&config, recipe.function, arguments, nullptr));
  }

 public:
  static const Driver& get() {
    static const Driver driver;
    return driver;
  }

  // The default stream, 0, cannot be captured.
  bool is_capturing(void* stream) const {
    int status = 0;
    return stream && opened && !cuStreamIsCapturing(stream, &status) && status;
  }

  // Returns why the launch failed, or an empty string.
  std::string launch(const Recipe& recipe, unsigned blocks, char* params, void* stream) const {
    if (!opened) return "the CUDA driver is too old: it has no cuLaunchKernelEx";
    void* current = nullptr;
    cuCtxGetCurrent(&current);
    if (current == recipe.context) return launch_in_context(recipe, blocks, params, stream);
    if (const int status = cuCtxPushCurrent(recipe.context)) return failure("cuCtxPushCurrent_v2", status);
    const std::string result = launch_in_context(recipe, blocks, params, stream);
    cuCtxPopCurrent(&current);
    return result;
  }
};
