// The key tiles of a work item: those of its key range, then with general masks its list of sparse ones.
#pragma once
#include "common/work.cuh"
#include "sm80/tiles.cuh"

struct KeyStep {
  int first_key, end_key;  // keys from end_key on belong to another work item, or to none
  const uint32_t* live;    // SparseStep::live, or null if all keys before end_key are loaded

  DEVICE_MEMBER bool loads(int offset) const {
    return live ? __ldg(live + offset / 32) >> offset % 32 & 1 : first_key + offset < end_key;
  }
};

class KeySteps {
  static_assert(!kGeneralMasks || kKeys <= 8 * sizeof(SparseStep::live));
  const Work& work;
  const SparseStep* sparse = nullptr;
  int dense_count, sparse_count = 0;

 public:
  DEVICE_MEMBER KeySteps(const AttentionParams& p, const Work& work)
      : work(work), dense_count(ceil_div(work.key_end - work.key_begin, kKeys)) {
    if (kGeneralMasks && work.steps_offset >= 0) {
      sparse_count = __ldg(p.plan + work.steps_offset);
      sparse = reinterpret_cast<const SparseStep*>(p.plan + work.steps_offset + 1);
    }
  }

  DEVICE_MEMBER int count() const { return dense_count + sparse_count; }

  // A step past the last one loads no key.
  DEVICE_MEMBER KeyStep operator[](int step) const {
    if (!kGeneralMasks || step < dense_count || step >= count()) return {work.key_begin + step * kKeys, work.key_end, nullptr};
    const SparseStep& listed = sparse[step - dense_count];
    const int first_key = __ldg(&listed.first_key);
    return {first_key, first_key + kKeys, listed.live};
  }
};
