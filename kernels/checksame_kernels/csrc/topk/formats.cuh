// The layouts of a cached MLA token.
//
//   plain       kDim 16-bit values
//   fp8_ds_mla  512 e4m3 values, 4 fp32 scales (one for 128 channels), 64 bf16 RoPE values: 656 bytes
//   fp8_v4      448 e4m3 values, 64 bf16 RoPE values; at the end of the page, 7 exponent bytes (one for 64
//               channels) and a byte of padding: 584 bytes
#pragma once
#include "common/numeric.cuh"

enum class Format { plain, fp8_ds_mla, fp8_v4 };

constexpr Format kFormat = Format::FORMAT;
constexpr bool kPacked = kFormat != Format::plain, kScalesApart = kFormat == Format::fp8_v4;
constexpr int kDim = QK_DIM, kLatentDim = 512;                         // a key's channels, and the first that are its value
constexpr int kCodes = kDim - 64, kScaleChannels = kScalesApart ? 64 : 128;  // packed: the channels in e4m3
constexpr int kRopeOffset = kScalesApart ? kCodes : kCodes + 16;
constexpr int kRowBytes = kPacked ? kRopeOffset + 128 : 2 * kDim;  // that are contiguous in the cache
