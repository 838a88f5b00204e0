// GGUF's IQ1, IQ2 and IQ3 types, as layouts like those of low_bit.h.
#pragma once

#include "formats/low_bit.h"

namespace draftwood {
namespace {

// Each `Group` of 4 or 8 weights is an entry of a codebook, with perhaps a sign for each weight.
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
  static INLINE Words entry(Lanes in, int chunk, int i, const Codebook* codebook) {
    const int word = chunk * kIndices / 4 + i / 4, bit = (chunk * kIndices + i) * HighBits;
    if (!HighBits) return gather(codebook->entries, in.word_at(word), i % 4);
    const Words high = in.word(kHighAt + bit / 32) >> bit % 32 & ((1 << HighBits) - 1);
    return gather(codebook->entries, (in.word(word) >> i % 4 * 8 & 255) | high << 8);
  }
  // Each weight's index into the codebook's `codes`, in a byte.
  static INLINE void signed_entries(const Words* entries, Words signs, Words* quads) {
    UNROLL for (int i = 0; i < kIndices; i++) {
      const Words entry = entries[i];
      if (Group == 4) {
        quads[i] = entry | (signs >> (i / 2 + i % 2 * 4) & 0x01010101);
        continue;
      }
      UNROLL for (int half = 0; half < 2; half++) quads[2 * i + half] =
          nibbles(entry | (signs >> i & 0x11111111), half);
    }
  }
  static INLINE void code_indices(Lanes in, int chunk, const Codebook* codebook, Words* quads) {
    Words entries[kIndices];
    UNROLL for (int i = 0; i < kIndices; i++) entries[i] = entry(in, chunk, i, codebook);
    signed_entries(entries, Signs ? in.word(kSignsAt + chunk) : Words{}, quads);
  }
  static INLINE void codes(Lanes in, int chunk, const Codebook* codebook, Words* quads) {
    code_indices(in, chunk, codebook, quads);
    UNROLL for (int quad = 0; quad < kQuads; quad++) quads[quad] = look_up(codebook->codes, quads[quad]);
  }
  template <class In>
  static INLINE Floats factor(In in) {
    return in.half(0) * (1.f / Divisor);
  }
  template <class In>
  static INLINE Words scale_bytes(In in, int word, int at = kScalesAt) {
    if (HalfScales) return 2 * nibbles(in.word(at + word / 2), word % 2) + 0x01010101;
    const Words two = in.word(at) >> 8 * word;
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

// Reading the codebook takes several times as long as the product. So the most used types look it up once, at load, and
// keep each weight's index of `Bits` instead. That takes up to 29% more memory. IQ3_XXS would take more, so its last
// `Kept` chunks of a block stay as they are, each as its indices and a word of signs.
template <class Source, int Bits, int Kept>
struct ExpandedLayout
    : LowBitLayout<1,
                   Bits*(kBlockChunks - Kept) + (Source::kIndices / 4 + 1) * Kept + Source::kWords - Source::kScalesAt,
                   Source::kOffset, Source::kLargestCode> {
  static_assert(!Kept || Source::kHighAt == Source::kSignsAt, "a kept chunk has no high bits");
  using Lanes = PackedLanes<ExpandedLayout>;
  static constexpr int kExpanded = kBlockChunks - Kept, kIndexWords = Source::kIndices / 4;
  static constexpr int kept_at(int chunk) { return Bits * kExpanded + (kIndexWords + 1) * (chunk - kExpanded); }

  static INLINE void codes(Lanes in, int chunk, const Codebook* codebook, Words* quads) {
    if (chunk >= kExpanded) {
      Words entries[Source::kIndices];
      UNROLL for (int i = 0; i < Source::kIndices; i++) {
        entries[i] = gather(codebook->entries, in.word_at(kept_at(chunk) + i / 4), i % 4);
      }
      Source::signed_entries(entries, in.word(kept_at(chunk) + kIndexWords), quads);
    } else if (Bits == 3) {
      three_bits(in, chunk, quads);
    } else {
      UNROLL for (int quad = 0; quad < kQuads; quad++) quads[quad] = nibbles(in.word(4 * chunk + quad / 2), quad % 2);
    }
    UNROLL for (int quad = 0; quad < kQuads; quad++) quads[quad] = look_up(codebook->codes, quads[quad]);
  }
  static INLINE Floats factor(Lanes in) { return Source::factor(in); }
  static INLINE Words scale_bytes(Lanes in, int word) { return Source::scale_bytes(in, word, kept_at(kBlockChunks)); }
};

template <class Type, int Bits, int Kept = 0>
struct Expanded {
  using Source = typename Type::Layout;
  using Layout = ExpandedLayout<Source, Bits, Kept>;
  static constexpr int kStoredBytes = Type::kStoredBytes;

  static void convert(const StoredLanes& in, typename Layout::Lanes out) {
    alignas(64) char block[Source::kBytes * kPanel];
    const PackedLanes<Source> source{block, 0};
    Type::convert(in, source);
    for (int chunk = 0; chunk < Layout::kExpanded; chunk++) {
      Words quads[kQuads];
      Source::code_indices(source, chunk, in.codebook, quads);
      if (Bits == 3) set_three_bits(out, chunk, quads);
      for (int i = 0; Bits == 4 && i < 4; i++) out.set_word(4 * chunk + i, quads[2 * i] | quads[2 * i + 1] << 4);
    }
    for (int chunk = Layout::kExpanded; chunk < kBlockChunks; chunk++) {
      const int at = Layout::kept_at(chunk), words = Layout::kIndexWords;
      for (int i = 0; i < words; i++) out.set_word(at + i, source.word(words * chunk + i));
      out.set_word(at + words, source.word(Source::kSignsAt + chunk));
    }
    for (int i = Source::kScalesAt; i < Source::kWords; i++) {
      out.set_word(Layout::kept_at(kBlockChunks) + i - Source::kScalesAt, source.word(i));
    }
    memcpy(out.half_at(0), source.half_at(0), sizeof(Halves));
  }
};

}  // namespace
}  // namespace draftwood
