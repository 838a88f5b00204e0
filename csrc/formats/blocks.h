// GGUF's block formats. A weight is `scale * (code - kOffset) + min`, with the codes and scales that the file stores.
//
// A panel keeps the bytes of 32 rows' blocks, interleaved: each 16-bit field for all the columns, then each 32-bit
// word. A vector then holds the same field of neighbouring columns, and a word of codes covers four neighbouring
// inputs.
#pragma once

#include "isa/dot.h"

namespace draftwood {
namespace {

constexpr int kQuads = kGroup / 4;

// kLanes columns of one packed block.
template <class Format>
struct PackedLanes {
  char* block;
  int column;

  INLINE char* half_at(size_t index) const { return block + 2 * (index * kPanel + column); }
  INLINE char* word_at(size_t index) const {
    return block + 2 * kPanel * Format::kHalves + 4 * (index * kPanel + column);
  }
  INLINE Floats half(size_t index) const { return load_f16(half_at(index)); }
  INLINE Words word(size_t index) const { return load<Words>(word_at(index)); }
  INLINE void set_word(size_t index, Words value) const { memcpy(word_at(index), &value, sizeof value); }
};

INLINE Floats to_floats(Words numbers) { return __builtin_convertvector((Ints)numbers, Floats); }
INLINE Words nibbles(Words word, int high) { return word >> 4 * high & 0x0f0f0f0f; }

// A chunk's codes of 4 or 5 bits take as many words, from `first` on. With 4 bits, a word holds two quads. With 5, it
// holds one in the low bits of its bytes, and pieces of quads 5 to 7 above.
template <int Bits, class Lanes>
INLINE void set_codes(Lanes out, size_t first, const Words (&quads)[kQuads]) {
  if (Bits == 4) {
    UNROLL for (int i = 0; i < 4; i++) out.set_word(first + i, quads[2 * i] | quads[2 * i + 1] << 4);
    return;
  }
  UNROLL for (int i = 0; i < 3; i++) out.set_word(first + i, quads[i] | (quads[5 + i] << 5 & 0xe0e0e0e0));
  UNROLL for (int i = 0; i < 2; i++) {
    out.set_word(first + 3 + i, quads[3 + i] | (quads[5 + i] << 3 & 0xc0c0c0c0) | (quads[7] << (2 - i) & 0x20202020));
  }
}

template <int Bits, class Lanes>
INLINE Words get_codes(Lanes in, size_t first, int quad) {
  if (Bits == 4) return nibbles(in.word(first + quad / 2), quad % 2);
  if (quad < 5) return in.word(first + quad) & 0x1f1f1f1f;
  const Words low = in.word(first + quad - 5) >> 5 & 0x07070707;
  if (quad < 7) return low | (in.word(first + quad - 2) >> 3 & 0x18181818);
  return low | (in.word(first + 3) >> 2 & 0x08080808) | (in.word(first + 4) >> 1 & 0x10101010);
}

// `Bits` is the width of an unpacked code. The stored block has its 16-bit fields first, unless a format says
// otherwise. For each chunk of a block, a format gives `codes` (a byte each, for four inputs), `scale`, and perhaps
// `min`.
template <int Inputs, int Halves, int Words, int Bits, int Offset, bool Mins = false>
struct BlockLayout {
  static constexpr int kInputs = Inputs, kHalves = Halves, kWords = Words, kBits = Bits, kOffset = Offset;
  static constexpr bool kMins = Mins;
  static constexpr int kParts = 1;  // scales in a chunk
  static constexpr int kHalvesAt = 0, kWordsAt = 2 * Halves, kBytes = 2 * Halves + 4 * Words;
  static constexpr int kStoredBytes = kBytes;

  // Called once on each packed block, for a format whose bits unpack faster in another order than the file's.
  template <class Lanes>
  static INLINE void rearrange(Lanes) {}
};

// Q4_0, Q4_1, Q5_0 and Q5_1: a scale, perhaps a min, perhaps the fifth bits, and inputs i and i + 16 in each byte.
template <int Bits, bool Mins>
struct SmallBlock : BlockLayout<32, 1 + Mins, Bits, Bits, Mins ? 0 : 1 << (Bits - 1), Mins> {
  static INLINE void rearrange(PackedLanes<SmallBlock> block) {
    Words quads[kQuads];
    UNROLL for (int quad = 0; quad < kQuads; quad++) {
      quads[quad] = nibbles(block.word(Bits - 4 + quad % 4), quad / 4);
      if (Bits == 5) quads[quad] |= ((block.word(0) >> 4 * quad & 15) * 0x204081 & 0x01010101) << 4;
    }
    set_codes<Bits>(block, 0, quads);
  }

  static INLINE Words codes(PackedLanes<SmallBlock> in, unsigned, int quad) { return get_codes<Bits>(in, 0, quad); }
  static INLINE Floats scale(PackedLanes<SmallBlock> in, unsigned, int) { return in.half(0); }
  static INLINE Floats min(PackedLanes<SmallBlock> in, unsigned) { return in.half(1); }
};

// Q4_K and Q5_K: two 16-bit factors, a 6-bit scale and min for each chunk, perhaps the fifth bits, and two chunks'
// codes in each byte.
template <int Bits>
struct SuperBlock : BlockLayout<256, 2, 3 + 8 * Bits, Bits, 0, true> {
  static constexpr int kScaleWords = 3;

  // A byte for each of the first or the last four chunks. The scales are field 0, and the mins field 1.
  static INLINE Words six_bits(PackedLanes<SuperBlock> in, int field, unsigned last) {
    if (!last) return in.word(field) & 0x3f3f3f3f;
    return nibbles(in.word(2), field) | (in.word(field) >> 2 & 0x30303030);
  }
  static INLINE Floats six_bits_of(PackedLanes<SuperBlock> in, int field, unsigned chunk) {
    return to_floats(six_bits(in, field, chunk / 4) >> chunk % 4 * 8 & 63);
  }
  static INLINE Words scale_bytes(PackedLanes<SuperBlock> in, unsigned word) { return six_bits(in, 0, word); }

  static INLINE void rearrange(PackedLanes<SuperBlock> block) {
    Words stored[8 * Bits];
    for (int i = 0; i < 8 * Bits; i++) stored[i] = block.word(kScaleWords + i);
    for (int chunk = 0; chunk < 8; chunk++) {
      Words quads[kQuads];
      UNROLL for (int quad = 0; quad < kQuads; quad++) {
        quads[quad] = nibbles(stored[(Bits - 4 + chunk / 2) * kQuads + quad], chunk % 2);
        if (Bits == 5) quads[quad] |= (stored[quad] >> chunk & 0x01010101) << 4;
      }
      set_codes<Bits>(block, kScaleWords + Bits * chunk, quads);
    }
  }

  static INLINE Words codes(PackedLanes<SuperBlock> in, size_t chunk, int quad) {
    return get_codes<Bits>(in, kScaleWords + Bits * chunk, quad);
  }
  static INLINE Floats scale(PackedLanes<SuperBlock> in, unsigned chunk, int) {
    return in.half(0) * six_bits_of(in, 0, chunk);
  }
  static INLINE Floats min(PackedLanes<SuperBlock> in, unsigned chunk) {
    return -in.half(1) * six_bits_of(in, 1, chunk);
  }
};

// 32 words of low nibbles, 16 of high bits, a signed byte of scale for every 16 inputs, and a 16-bit factor.
struct Q6_K : BlockLayout<256, 1, 52, 6, 32> {
  static constexpr int kParts = 2, kHalvesAt = 208, kWordsAt = 0;

  // A chunk then has six words. Each holds a quad in the low 6 bits of its bytes, and a third of quad 6 or 7 above.
  static INLINE void rearrange(PackedLanes<Q6_K> block) {
    Words stored[48];
    for (int i = 0; i < 48; i++) stored[i] = block.word(i);
    for (int chunk = 0; chunk < 8; chunk++) {
      const Words *low = stored + (chunk / 4 * 2 + chunk % 2) * kQuads, *high = stored + 32 + chunk / 4 * kQuads;
      auto codes = [&](int quad) {
        return nibbles(low[quad], chunk / 2 % 2) | (high[quad] >> chunk % 4 * 2 & 0x03030303) << 4;
      };
      UNROLL for (int i = 0; i < 6; i++) {
        block.set_word(6 * chunk + i, codes(i) | (codes(6 + i / 3) << (6 - i % 3 * 2) & 0xc0c0c0c0));
      }
    }
  }

  static INLINE Words codes(PackedLanes<Q6_K> in, size_t chunk, int quad) {
    if (quad < 6) return in.word(6 * chunk + quad) & 0x3f3f3f3f;
    const size_t first = 6 * chunk + 3 * (quad - 6);
    return (in.word(first) >> 6 & 0x03030303) | (in.word(first + 1) >> 4 & 0x0c0c0c0c) |
           (in.word(first + 2) >> 2 & 0x30303030);
  }
  static INLINE Words scale_bytes(PackedLanes<Q6_K> in, unsigned word) { return in.word(48 + word); }
  static INLINE Floats scale(PackedLanes<Q6_K> in, unsigned chunk, int part) {
    const Words on_top = scale_bytes(in, chunk / 2) << (24 - 8 * (chunk % 2 * 2 + part));
    return in.half(0) * __builtin_convertvector((Ints)on_top >> 24, Floats);
  }
};

INLINE Words with_byte_offset(Words signed_bytes) { return signed_bytes ^ kByteOffset * 0x01010101u; }

struct Q8_0 : BlockLayout<32, 1, 8, 8, kByteOffset> {
  static INLINE Words codes(PackedLanes<Q8_0> in, unsigned, int quad) { return with_byte_offset(in.word(quad)); }
  static INLINE Floats scale(PackedLanes<Q8_0> in, unsigned, int) { return in.half(0); }
};

// In the IQ4 formats, a nibble picks one of 16 unevenly spaced values.
template <class Lanes>
INLINE Words nonlinear_codes(Lanes in, size_t first_word, int quad) {
  static constexpr int8_t kValues[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
  return with_byte_offset(look_up(kValues, nibbles(in.word(first_word + quad % 4), quad / 4)));
}

struct IQ4_NL : BlockLayout<32, 1, 4, 8, kByteOffset> {
  static INLINE Words codes(PackedLanes<IQ4_NL> in, unsigned, int quad) { return nonlinear_codes(in, 0, quad); }
  static INLINE Floats scale(PackedLanes<IQ4_NL> in, unsigned, int) { return in.half(0); }
};

// A 16-bit factor, the high 2 bits and the low 4 bits of each chunk's scale, and the codes.
struct IQ4_XS : BlockLayout<256, 2, 33, 8, kByteOffset> {
  static INLINE Words codes(PackedLanes<IQ4_XS> in, unsigned chunk, int quad) {
    return nonlinear_codes(in, 1 + 4 * chunk, quad);
  }
  static INLINE Floats scale(PackedLanes<IQ4_XS> in, unsigned chunk, int) {
    const Words high = __builtin_convertvector(load<Halves>(in.half_at(1)), Words) >> 2 * chunk & 3;
    return in.half(0) * (to_floats((in.word(0) >> 4 * chunk & 15) | high << 4) - 32);
  }
};

// A nibble is a float with a sign, two bits of exponent and one of mantissa. These are twice its value.
INLINE Words four_bit_floats(Words nibbles) {
  static constexpr int8_t kCodes[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
  return look_up(kCodes, nibbles);
}

// A byte with the scale's exponent, and the codes. The panel gives that byte a 16-bit field.
struct MXFP4 : BlockLayout<32, 1, 4, 5, 12> {
  static constexpr int kWordsAt = 1, kStoredBytes = 17;

  static INLINE Words codes(PackedLanes<MXFP4> in, unsigned, int quad) {
    return four_bit_floats(nibbles(in.word(quad % 4), quad / 4));
  }
  static INLINE Floats scale(PackedLanes<MXFP4> in, unsigned, int) {
    const Words exponent = __builtin_convertvector(load<Halves>(in.half_at(0)), Words) & 255;
    return (Floats)(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
  }
};

// An 8-bit float for every 16 inputs, and the codes.
struct NVFP4 : BlockLayout<64, 0, 9, 5, 12> {
  static constexpr int kParts = 2;

  static INLINE Words codes(PackedLanes<NVFP4> in, unsigned chunk, int quad) {
    return four_bit_floats(nibbles(in.word(1 + 4 * chunk + quad / 4 * 2 + quad % 2), quad / 2 % 2));
  }
  static INLINE Floats scale(PackedLanes<NVFP4> in, unsigned chunk, int part) {
    const Words byte = in.word(0) >> 8 * (2 * chunk + part) & 255, bits = byte & 127;
    const Floats value = bits < 8 ? to_floats(bits) * 0x1p-10f : (Floats)((bits << 20) + (119 << 23));
    return byte == 127 ? Floats{} : value;
  }
};

}  // namespace
}  // namespace draftwood
