// Paged attention, plainly: one warp for each query row and head, one key at a time.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>

// binding.py has the same fields, in the same order. Strides count elements.
struct Call {
  const void *q, *k, *v;
  void *out;
  const int *request_of_row, *position_of_row, *kv_lens, *block_table;
  int64_t q_row, q_head, k_page, k_slot, k_head, v_page, v_slot, v_head, table_row;
  int rows, heads, group, dim, page_size, causal, bf16;
  float scale;
};

constexpr int kLanes = 32;

template <typename T, int kDim>
__global__ void attend(Call c) {
  constexpr int kEach = kDim / kLanes;  // lane l holds channels l, l + 32, ...
  const int row = blockIdx.x, head = blockIdx.y, lane = threadIdx.x;
  const int request = c.request_of_row[row], kv_head = head / c.group;
  const int keys = c.causal ? c.position_of_row[row] + 1 : c.kv_lens[request];

  const T *q = static_cast<const T *>(c.q) + row * c.q_row + head * c.q_head + lane;
  float query[kEach], mixed[kEach] = {}, top = -INFINITY, total = 0;
  for (int i = 0; i < kEach; ++i) query[i] = float(q[i * kLanes]);

  for (int key = 0; key < keys; ++key) {
    const int64_t page = c.block_table[request * c.table_row + key / c.page_size], slot = key % c.page_size;
    const T *k = static_cast<const T *>(c.k) + page * c.k_page + slot * c.k_slot + kv_head * c.k_head + lane;
    const T *v = static_cast<const T *>(c.v) + page * c.v_page + slot * c.v_slot + kv_head * c.v_head + lane;

    float score = 0;
    for (int i = 0; i < kEach; ++i) score += query[i] * float(k[i * kLanes]);
    for (int step = kLanes / 2; step; step /= 2) score += __shfl_xor_sync(~0u, score, step);
    score = __fmul_rn(score, c.scale);  // never fused into the subtractions below

    const float new_top = fmaxf(top, score), weight = expf(score - new_top), fade = expf(top - new_top);
    total = total * fade + weight;
    for (int i = 0; i < kEach; ++i) mixed[i] = mixed[i] * fade + weight * float(v[i * kLanes]);
    top = new_top;
  }

  T *out = static_cast<T *>(c.out) + (int64_t(row) * c.heads + head) * kDim + lane;
  for (int i = 0; i < kEach; ++i) out[i * kLanes] = T(mixed[i] / total);
}

// Gives the error's text, or null.
extern "C" const char *launch(const Call *call, cudaStream_t stream) {
  auto kernel = call->dim == 64 ? attend<__half, 64> : attend<__half, 128>;
  if (call->bf16) kernel = call->dim == 64 ? attend<__nv_bfloat16, 64> : attend<__nv_bfloat16, 128>;
  kernel<<<dim3(call->rows, call->heads), kLanes, 0, stream>>>(*call);
  const cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}
