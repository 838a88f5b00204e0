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
  const Codebook* codebook;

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
  static constexpr int kChunkWords = 0;  // set where a chunk's codes are that many words, and cheap to unpack
};

// Two bits a weight: a chunk takes two words, each with a quad in every pair of bits. Q2_K has four words of scales and
// mins after them, a nibble each. The ternary types have neither.
template <bool Ternary>
struct TwoBits : LowBitLayout<2 - Ternary, Ternary ? 16 : 20, Ternary, 3> {
  using Lanes = PackedLanes<TwoBits>;
  static constexpr bool kMins = !Ternary;
  static constexpr int kChunkWords = 2;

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

// A chunk's codes in three words. Each has two quads in the low six bits of its bytes, and pieces of quads 6 and 7
// above.
template <class Lanes>
INLINE void set_three_bits(Lanes out, int chunk, const Words (&quads)[kQuads]) {
  const Words tops[] = {quads[6] << 6, quads[7] << 6, (quads[6] << 4 & 0x40404040) | (quads[7] << 5 & 0x80808080)};
  UNROLL for (int i = 0; i < 3; i++) {
    out.set_word(3 * chunk + i, quads[2 * i] | quads[2 * i + 1] << 3 | (tops[i] & 0xc0c0c0c0));
  }
}
template <class Lanes>
INLINE void three_bits(Lanes in, int chunk, Words* quads) {
  UNROLL for (int quad = 0; quad < 6; quad++) quads[quad] = in.word(3 * chunk + quad / 2) >> quad % 2 * 3 & 0x07070707;
  UNROLL for (int i = 0; i < 2; i++) {
    quads[6 + i] = (in.word(3 * chunk + i) >> 6 & 0x03030303) | (in.word(3 * chunk + 2) >> (4 + i) & 0x04040404);
  }
}

// Four words of scales follow the codes.
struct Q3_K : LowBitLayout<1, 28, 4, 7> {
  using Layout = Q3_K;
  using Lanes = PackedLanes<Q3_K>;
  static constexpr int kStoredBytes = 110, kChunkWords = 3;

  static void convert(const StoredLanes& in, Lanes out) {
    for (int chunk = 0; chunk < kBlockChunks; chunk++) {
      Words quads[kQuads];
      read_two_bits(in, 32, chunk, quads);
      UNROLL for (int quad = 0; quad < kQuads; quad++) quads[quad] |= (in.word(4 * quad) >> chunk & 0x01010101) << 2;
      set_three_bits(out, chunk, quads);
    }
    for (int word = 0; word < 4; word++) {
      const Words six_bits = nibbles(in.word(96 + word % 2 * 4), word / 2) | (in.word(104) >> 2 * word & 0x03030303)
                                                                                 << 4;
      out.set_word(24 + word, (Words)((SignedBytes)six_bits - 32));
    }
    set_half(out, 0, in.half(108));
  }
  static INLINE void codes(Lanes in, int chunk, const Codebook*, Words* quads) { three_bits(in, chunk, quads); }
  static INLINE Floats factor(Lanes in) { return in.half(0); }
  static INLINE Words scale_bytes(Lanes in, int word) { return in.word(24 + word); }
};

}  // namespace
}  // namespace draftwood
