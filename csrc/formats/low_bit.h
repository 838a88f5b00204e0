// GGUF's types of under four bits. Each is converted at load into one of a few layouts, with no loss and little growth.
//
// In all of them a weight is `factor * scale * (code - kOffset) - min_factor * min`, with a signed byte of scale for
// every 16 inputs. A layout gives those, and a block's codes as bytes.
#pragma once

#include "formats/blocks.h"

namespace draftwood {
namespace {

constexpr int kBlockChunks = 256 / kGroup;

// A byte of each lane, sign-extended.
INLINE Ints signed_byte(Words bytes, int index) { return (Ints)(bytes << (24 - 8 * index)) >> 24; }
// Four fields of `bits` from the bottom of each lane, in a byte each.
INLINE Words spread(Words fields, int bits) {
  Words bytes{};
  UNROLL for (int i = 0; i < 4; i++) bytes |= (fields >> bits * i & ((1 << bits) - 1)) << 8 * i;
  return bytes;
}

// kLanes blocks as the file stores them, read at any byte.
struct StoredLanes {
  const char* blocks[kLanes];

  template <class Number>
  INLINE Words get(int at) const {
    Words lanes;
    UNROLL for (int lane = 0; lane < kLanes; lane++) lanes[lane] = load<Number>(blocks[lane] + at);
    return lanes;
  }
  INLINE Words byte(int at) const { return get<uint8_t>(at); }
  INLINE Words half(int at) const { return get<uint16_t>(at); }
  INLINE Words word(int at) const { return get<uint32_t>(at); }
};

template <class Layout>
INLINE void set_half(PackedLanes<Layout> out, int index, Words bits) {
  const Halves halves = __builtin_convertvector(bits, Halves);
  memcpy(out.half_at(index), &halves, sizeof halves);
}

template <int Halves, int Words, int Offset, int LargestCode>
struct LowBitLayout : BlockLayout<256, Halves, Words, 0, Offset> {
  static constexpr int kLargestCode = LargestCode;
};

// Two bits a weight: a chunk takes two words, each with a quad in every pair of bits. Q2_K has four words of scales and
// mins after them, a nibble each. The ternary types have neither.
template <bool Ternary>
struct TwoBits : LowBitLayout<2 - Ternary, Ternary ? 16 : 20, Ternary, 3> {
  using Lanes = PackedLanes<TwoBits>;
  static constexpr bool kMins = !Ternary;

  static INLINE void set_codes(Lanes out, int chunk, const Words (&quads)[kQuads]) {
    UNROLL for (int i = 0; i < 2; i++) {
      out.set_word(2 * chunk + i, quads[4 * i] | quads[4 * i + 1] << 2 | quads[4 * i + 2] << 4 | quads[4 * i + 3] << 6);
    }
  }
  static INLINE void codes(Lanes in, int chunk, const Codebook*, Words* quads) {
    UNROLL for (int quad = 0; quad < kQuads; quad++) quads[quad] =
        in.word(2 * chunk + quad / 4) >> quad % 4 * 2 & 0x03030303;
  }
  static INLINE Floats factor(Lanes in) { return in.half(0); }
  static INLINE Words scale_bytes(Lanes in, int word) {
    return Ternary ? Words{} + 0x01010101 : nibbles(in.word(16 + word), 0);
  }
  static INLINE Words min_bytes(Lanes in, int word) { return nibbles(in.word(16 + word), 1); }
};

// The low two bits of a chunk's codes, in Q2_K, Q3_K and TQ2_0.
INLINE void read_two_bits(const StoredLanes& in, int at, int chunk, Words (&quads)[kQuads]) {
  UNROLL for (int quad = 0; quad < kQuads; quad++) {
    quads[quad] = in.word(at + chunk / 4 * 32 + 4 * quad) >> chunk % 4 * 2 & 0x03030303;
  }
}

struct Q2_K {
  using Layout = TwoBits<false>;
  static constexpr int kStoredBytes = 84;

  static void convert(const StoredLanes& in, Layout::Lanes out) {
    for (int chunk = 0; chunk < kBlockChunks; chunk++) {
      Words quads[kQuads];
      read_two_bits(in, 16, chunk, quads);
      Layout::set_codes(out, chunk, quads);
    }
    for (int word = 0; word < 4; word++) out.set_word(16 + word, in.word(4 * word));
    for (int i = 0; i < 2; i++) set_half(out, i, in.half(80 + 2 * i));
  }
};

// TQ1_0 has five base-3 digits in each byte, as a fraction of 256, and four in the last four bytes.
template <bool Base3>
struct TernaryType {
  using Layout = TwoBits<true>;
  static constexpr int kStoredBytes = Base3 ? 54 : 66;

  static INLINE Words digits(const StoredLanes& in, int input) {
    const int first = input < 160 ? 0 : input < 240 ? 160 : 240, run = input < 160 ? 32 : input < 240 ? 16 : 4;
    constexpr uint32_t kPowers[] = {1, 3, 9, 27, 81};
    const Words bytes = in.word(first / 5 + (input - first) % run);
    auto digit = [&](Words two) { return (two * kPowers[(input - first) / run] & 0x00ff00ff) * 3 >> 8 & 0x00030003; };
    return digit(bytes & 0x00ff00ff) | digit(bytes >> 8 & 0x00ff00ff) << 8;
  }
  static void convert(const StoredLanes& in, Layout::Lanes out) {
    for (int chunk = 0; chunk < kBlockChunks; chunk++) {
      Words quads[kQuads];
      if (!Base3) read_two_bits(in, 0, chunk, quads);
      for (int quad = 0; Base3 && quad < kQuads; quad++) quads[quad] = digits(in, chunk * kGroup + 4 * quad);
      Layout::set_codes(out, chunk, quads);
    }
    set_half(out, 0, in.half(kStoredBytes - 2));
  }
};

// A chunk takes three words. Each has two quads in the low six bits of its bytes, and pieces of quads 6 and 7 above.
// Four words of scales follow.
struct Q3_K : LowBitLayout<1, 28, 4, 7> {
  using Layout = Q3_K;
  using Lanes = PackedLanes<Q3_K>;
  static constexpr int kStoredBytes = 110;

  static void convert(const StoredLanes& in, Lanes out) {
    for (int chunk = 0; chunk < kBlockChunks; chunk++) {
      Words quads[kQuads];
      read_two_bits(in, 32, chunk, quads);
      UNROLL for (int quad = 0; quad < kQuads; quad++) quads[quad] |= (in.word(4 * quad) >> chunk & 0x01010101) << 2;
      const Words tops[] = {quads[6] << 6, quads[7] << 6, (quads[6] << 4 & 0x40404040) | (quads[7] << 5 & 0x80808080)};
      UNROLL for (int i = 0; i < 3; i++) {
        out.set_word(3 * chunk + i, quads[2 * i] | quads[2 * i + 1] << 3 | (tops[i] & 0xc0c0c0c0));
      }
    }
    for (int word = 0; word < 4; word++) {
      const Words six_bits = nibbles(in.word(96 + word % 2 * 4), word / 2) | (in.word(104) >> 2 * word & 0x03030303)
                                                                                 << 4;
      out.set_word(24 + word, (Words)((SignedBytes)six_bits - 32));
    }
    set_half(out, 0, in.half(108));
  }
  static INLINE void codes(Lanes in, int chunk, const Codebook*, Words* quads) {
    UNROLL for (int quad = 0; quad < 6; quad++) quads[quad] =
        in.word(3 * chunk + quad / 2) >> quad % 2 * 3 & 0x07070707;
    UNROLL for (int i = 0; i < 2; i++) {
      quads[6 + i] = (in.word(3 * chunk + i) >> 6 & 0x03030303) | (in.word(3 * chunk + 2) >> (4 + i) & 0x04040404);
    }
  }
  static INLINE Floats factor(Lanes in) { return in.half(0); }
  static INLINE Words scale_bytes(Lanes in, int word) { return in.word(24 + word); }
};

// The IQ types. Each `Group` of 4 or 8 weights is an entry of a codebook, with perhaps a sign for each weight.
//
// The words hold the indices' low bytes, then their high bits, the signs, and the scales. A scale is 2 * nibble + 1,
// for every 32 inputs or, with `HalfScales`, for every 16. The factor is the stored one over `Divisor`.
template <int Group, int HighBits, bool Signs, bool HalfScales, int Largest, int Divisor>
struct CodebookLayout
    : LowBitLayout<1, 64 / Group + 8 * HighBits / Group + 8 * Signs + 1 + HalfScales, Largest, 2 * Largest> {
  using Lanes = PackedLanes<CodebookLayout>;
  static constexpr int kIndices = kGroup / Group;  // in a chunk
  static constexpr int kHighAt = 64 / Group, kSignsAt = kHighAt + 8 * HighBits / Group,
                       kScalesAt = kSignsAt + 8 * Signs;

  // A sign goes where one shift brings it to the lowest bit of its weight's nibble.
  static INLINE void set_signs(Lanes out, int chunk, Words in_order) {
    Words placed{};
    UNROLL for (int quad = 0; quad < kQuads; quad++) {
      placed |= ((in_order >> 4 * quad & 15) * 0x204081 & 0x01010101) << (quad / 2 + quad % 2 * 4);
    }
    out.set_word(kSignsAt + chunk, placed);
  }
  static INLINE void indices(Lanes in, int chunk, Words* out) {
    UNROLL for (int i = 0; i < kIndices; i++) {
      out[i] = in.word(chunk * kIndices / 4 + i / 4) >> i % 4 * 8 & 255;
      const int bit = (chunk * kIndices + i) * HighBits;
      if (HighBits) out[i] |= (in.word(kHighAt + bit / 32) >> bit % 32 & ((1 << HighBits) - 1)) << 8;
    }
  }
  static INLINE void codes(Lanes in, int chunk, const Codebook* codebook, Words* quads) {
    Words entries[kIndices];
    indices(in, chunk, entries);
    const Words signs = Signs ? in.word(kSignsAt + chunk) : Words{};
    UNROLL for (int i = 0; i < kIndices; i++) {
      const Words entry = gather(codebook->entries, entries[i]);
      if (Group == 4) {
        quads[i] = look_up(codebook->codes, entry | (signs >> (i / 2 + i % 2 * 4) & 0x01010101));
        continue;
      }
      const Words both = entry | (signs >> i & 0x11111111);
      UNROLL for (int half = 0; half < 2; half++) quads[2 * i + half] = look_up(codebook->codes, nibbles(both, half));
    }
  }
  static INLINE Floats factor(Lanes in) { return in.half(0) * (1.f / Divisor); }
  static INLINE Words scale_bytes(Lanes in, int word) {
    if (HalfScales) return 2 * nibbles(in.word(kScalesAt + word / 2), word % 2) + 0x01010101;
    const Words two = in.word(kScalesAt) >> 8 * word;
    return ((two & 15) | (two & 0xf0) << 12) * 0x0202 + 0x01010101;
  }
  // From sixteen nibbles in order.
  static INLINE void set_half_scales(Lanes out, Words first, Words last) {
    out.set_word(kScalesAt, spread(first, 4) | spread(first >> 16, 4) << 4);
    out.set_word(kScalesAt + 1, spread(last, 4) | spread(last >> 16, 4) << 4);
  }
};

// From four fields of seven signs. Each eighth sign makes their number even.
INLINE Words with_parity(Words sevens) {
  const Words bytes = spread(sevens, 7);
  Words parity = bytes ^ bytes >> 4;
  parity ^= parity >> 2;
  return bytes | ((parity ^ parity >> 1) & 0x01010101) << 7;
}

// IQ2_XXS and IQ3_XXS have a word for each chunk, with its signs and its scale.
template <class Layout, int IndicesStride, int ExtrasAt, int ExtrasStride, int StoredBytes>
struct SmallestCodebook {
  static constexpr int kStoredBytes = StoredBytes;

  static void convert(const StoredLanes& in, typename Layout::Lanes out) {
    Words scales{};
    for (int chunk = 0; chunk < kBlockChunks; chunk++) {
      constexpr int kWords = Layout::kIndices / 4;
      for (int i = 0; i < kWords; i++) out.set_word(kWords * chunk + i, in.word(2 + IndicesStride * chunk + 4 * i));
      const Words extras = in.word(ExtrasAt + ExtrasStride * chunk);
      Layout::set_signs(out, chunk, with_parity(extras));
      scales |= extras >> 28 << 4 * chunk;
    }
    out.set_word(Layout::kScalesAt, scales);
    set_half(out, 0, in.half(0));
  }
};

struct IQ2_XXS : SmallestCodebook<CodebookLayout<8, 0, true, false, 43, 8>, 8, 6, 8, 66> {
  using Layout = CodebookLayout<8, 0, true, false, 43, 8>;
};

struct IQ3_XXS : SmallestCodebook<CodebookLayout<4, 0, true, false, 62, 4>, 8, 66, 4, 98> {
  using Layout = CodebookLayout<4, 0, true, false, 62, 4>;
};

// Sixteen bits hold an index of nine and seven signs.
struct IQ2_XS {
  using Layout = CodebookLayout<8, 1, true, true, 43, 8>;
  static constexpr int kStoredBytes = 74;

  static void convert(const StoredLanes& in, Layout::Lanes out) {
    Words high{};
    for (int chunk = 0; chunk < kBlockChunks; chunk++) {
      Words low{}, sevens{};
      for (int i = 0; i < 4; i++) {
        const Words both = in.half(2 + 8 * chunk + 2 * i);
        low |= (both & 255) << 8 * i;
        high |= (both >> 8 & 1) << (4 * chunk + i);
        sevens |= both >> 9 << 7 * i;
      }
      out.set_word(chunk, low);
      Layout::set_signs(out, chunk, with_parity(sevens));
    }
    out.set_word(Layout::kHighAt, high);
    Layout::set_half_scales(out, in.word(66), in.word(70));
    set_half(out, 0, in.half(0));
  }
};

// IQ2_S and IQ3_S keep each part apart, as the layout does.
template <class OwnLayout, int HighAt, int SignsAt, int ScalesAt, int StoredBytes>
struct LargestCodebook {
  using Layout = OwnLayout;
  static constexpr int kStoredBytes = StoredBytes;

  static void convert(const StoredLanes& in, typename Layout::Lanes out) {
    for (int i = 0; i < Layout::kHighAt; i++) out.set_word(i, in.word(2 + 4 * i));
    for (int i = 0; i < 2; i++) out.set_word(Layout::kHighAt + i, in.word(HighAt + 4 * i));
    for (int chunk = 0; chunk < kBlockChunks; chunk++) Layout::set_signs(out, chunk, in.word(SignsAt + 4 * chunk));
    if constexpr (StoredBytes - ScalesAt == 8) {
      Layout::set_half_scales(out, in.word(ScalesAt), in.word(ScalesAt + 4));
    } else {
      out.set_word(Layout::kScalesAt, in.word(ScalesAt));
    }
    set_half(out, 0, in.half(0));
  }
};

using IQ2_S = LargestCodebook<CodebookLayout<8, 2, true, true, 43, 8>, 66, 34, 74, 82>;
using IQ3_S = LargestCodebook<CodebookLayout<4, 1, true, false, 15, 1>, 66, 74, 106, 110>;

// In the IQ1 types, a bit shifts a whole group up or down by an eighth. It becomes the top bit of the index.
struct IQ1_S {
  using Layout = CodebookLayout<8, 4, false, false, 9, 8>;
  static constexpr int kStoredBytes = 50;

  static void convert(const StoredLanes& in, Layout::Lanes out) {
    Words high[4] = {}, scales{};
    for (int chunk = 0; chunk < kBlockChunks; chunk++) {
      out.set_word(chunk, in.word(2 + 4 * chunk));
      const Words extras = in.half(34 + 2 * chunk);
      for (int i = 0; i < 4; i++)
        high[chunk / 2] |= ((extras >> 3 * i & 7) | extras >> 15 << 3) << (chunk % 2 * 16 + 4 * i);
      scales |= (extras >> 12 & 7) << 4 * chunk;
    }
    for (int i = 0; i < 4; i++) out.set_word(Layout::kHighAt + i, high[i]);
    out.set_word(Layout::kScalesAt, scales);
    set_half(out, 0, in.half(0));
  }
};

// Each of the last four halves has four scales of three bits, and a nibble of the factor.
struct IQ1_M {
  using Layout = CodebookLayout<8, 4, false, true, 9, 8>;
  static constexpr int kStoredBytes = 56;

  static void convert(const StoredLanes& in, Layout::Lanes out) {
    for (int i = 0; i < Layout::kScalesAt; i++) out.set_word(i, in.word(4 * i));
    Words factor{}, scales[2] = {};
    for (int i = 0; i < 4; i++) {
      const Words bits = in.half(48 + 2 * i);
      factor |= bits >> 12 << 4 * i;
      scales[i / 2] |= spread(bits, 3) << i % 2 * 4;
    }
    for (int i = 0; i < 2; i++) out.set_word(Layout::kScalesAt + i, scales[i]);
    set_half(out, 0, factor);
  }
};

}  // namespace
}  // namespace draftwood
