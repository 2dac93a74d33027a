// The reduction kernels and the 16-bit casts, reached through the kernels' own interface.
#include "kernels/kernels.h"

#include <cmath>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "harness.h"

namespace hpcdl::testing {

using Kernel = void (*)(const ReduceJob&);

template <class To, class From>
std::vector<To> cast_with(Kernel kernel, DType dtype, const std::vector<From>& values) {
  const bool widens = sizeof(To) > sizeof(From);
  std::vector<To> result(values.size());
  const char* const source = reinterpret_cast<const char*>(values.data());
  kernel({{dtype, ReduceOp::Sum},
          widens ? Form::Tensor : Form::Partial,
          widens ? Form::Partial : Form::Tensor,
          &source,
          1,
          reinterpret_cast<char*>(result.data()),
          values.size()});
  return result;
}

// A 16-bit format, by the definition of IEEE 754.
struct Format {
  DType dtype;
  int fraction_bits;

  int infinity() const { return 0x7fff >> fraction_bits << fraction_bits; }

  // Infinity reads as the next power of two, which is where rounding places it.
  double magnitude(int bits) const {
    const int bias = (1 << (14 - fraction_bits)) - 1;
    const int exponent = bits >> fraction_bits, fraction = bits & ((1 << fraction_bits) - 1);
    return std::ldexp(exponent ? fraction + (1 << fraction_bits) : fraction,
                      std::max(exponent, 1) - bias - fraction_bits);
  }
};

constexpr Format kFormats[] = {{DType::Float16, 10}, {DType::BFloat16, 7}};

TEST(every_16_bit_float_widens_exactly) {
  std::vector<uint16_t> all(1 << 16);
  for (size_t bits = 0; bits < all.size(); ++bits) all[bits] = bits;
  for (const Format& format : kFormats) {
    for (const Kernel kernel : {reduce, kPortableKernels.reduce}) {
      const std::vector<float> wide = cast_with<float>(kernel, format.dtype, all);
      for (const uint16_t bits : all) {
        const int unsigned_bits = bits & 0x7fff;
        if (unsigned_bits > format.infinity()) {
          CHECK(std::isnan(wide[bits]));
          continue;
        }
        CHECK(std::signbit(wide[bits]) == (bits >= 0x8000));
        CHECK(std::abs(wide[bits]) ==
              (unsigned_bits == format.infinity() ? INFINITY : format.magnitude(unsigned_bits)));
      }
    }
  }
}

TEST(floats_round_to_nearest_even_at_every_boundary) {
  for (const Format& format : kFormats) {
    std::vector<float> wide;
    std::vector<uint16_t> expected;
    const auto expect = [&](float value, int bits) {
      wide.insert(wide.end(), {value, -value});
      expected.insert(expected.end(),
                      {static_cast<uint16_t>(bits), static_cast<uint16_t>(bits | 0x8000)});
    };
    for (int bits = 0; bits < format.infinity(); ++bits) {
      const float tie = (format.magnitude(bits) + format.magnitude(bits + 1)) / 2;
      expect(format.magnitude(bits), bits);
      expect(std::nextafter(tie, 0.0f), bits);
      expect(tie, bits + bits % 2);
      expect(std::nextafter(tie, INFINITY), bits + 1);
    }
    expect(std::numeric_limits<float>::max(), format.infinity());
    expect(INFINITY, format.infinity());

    const std::vector<uint32_t> nans{0x7f800001, 0x7fc00000, 0x7fffffff, 0xff800001, 0xffffffff};
    for (const Kernel kernel : {reduce, kPortableKernels.reduce}) {
      CHECK(cast_with<uint16_t>(kernel, format.dtype, wide) == expected);
      for (const uint16_t bits : cast_with<uint16_t>(kernel, format.dtype, nans)) {
        CHECK((bits & 0x7fff) > format.infinity());
      }
    }
  }
}

// Random bits, except that floats are moderate: which NaN an operation returns is the CPU's choice.
std::vector<char> random_array(DType dtype, size_t count, std::mt19937& random) {
  std::vector<char> bytes(count * info(dtype).bytes);
  for (char& byte : bytes) byte = dtype == DType::Bool ? random() % 2 : random();
  if (dtype < DType::Float16) return bytes;
  const bool complex = dtype == DType::Complex64 || dtype == DType::Complex128;
  const size_t width = info(dtype).bytes / (complex ? 2 : 1);
  for (size_t top = width - 1; top < bytes.size(); top += width)
    bytes[top] = (bytes[top] & 0x80) | (0x3f + random() % 2);
  return bytes;
}

void check_kernels_agree(const Reduction& reduction, Form from, Form to, std::mt19937& random) {
  constexpr size_t kCount = 541;  // more than a block, and no multiple of a vector
  const DType source_type = from == Form::Tensor ? reduction.dtype : info(reduction.dtype).partial;
  std::vector<std::vector<char>> arrays;
  std::vector<const char*> sources;
  while (sources.size() < 3) {
    sources.push_back(arrays.emplace_back(random_array(source_type, kCount, random)).data());
    std::vector<char> best(kCount * element_bytes(reduction.dtype, to)), portable(best.size());
    reduce({reduction, from, to, sources.data(), sources.size(), best.data(), kCount});
    kPortableKernels.reduce(
        {reduction, from, to, sources.data(), sources.size(), portable.data(), kCount});
    CHECK(best == portable);
  }
}

// long double is left out: it has padding bytes, and no vector code.
TEST(the_simd_kernels_give_the_portable_bits) {
  std::mt19937 random(1);
  for (size_t code = 0; code < kTensorDTypes; ++code) {
    const DType dtype = static_cast<DType>(code);
    if (dtype == DType::Float8E4M3 || dtype == DType::Float8E5M2 || dtype == DType::LongDouble)
      continue;
    for (const ReduceOp op : {ReduceOp::Sum, ReduceOp::Min, ReduceOp::Max, ReduceOp::Product}) {
      describe_case(std::string(simd_name()) + " " + info(dtype).name + " " + name_of(op));
      for (const Form from : {Form::Tensor, Form::Partial}) {
        for (const Form to : {Form::Tensor, Form::Partial}) {
          check_kernels_agree({dtype, op}, from, to, random);
          if (dtype != DType::Bool) check_kernels_agree({dtype, op, 0.3, 1.7, 3}, from, to, random);
          if (dtype != DType::Bool) check_kernels_agree({dtype, op, 1, 1.7, 3}, from, to, random);
        }
      }
    }
  }
}

TEST(sums_of_16_bit_floats_keep_nans_and_infinities) {
  std::vector<uint16_t> all(1 << 16), best(all.size()), portable(all.size());
  std::iota(all.begin(), all.end(), 0);
  for (const Format& format : kFormats) {
    for (const int bits : {0, 1, format.infinity() - 1, format.infinity(), 0xffff}) {
      const std::vector<uint16_t> other(all.size(), bits);
      const char* const sources[] = {reinterpret_cast<const char*>(all.data()),
                                     reinterpret_cast<const char*>(other.data())};
      ReduceJob job{{format.dtype, ReduceOp::Sum},        Form::Tensor, Form::Tensor, sources, 2,
                    reinterpret_cast<char*>(best.data()), all.size()};
      reduce(job);
      job.target = reinterpret_cast<char*>(portable.data());
      kPortableKernels.reduce(job);
      const auto is_nan = [&](uint16_t value) { return (value & 0x7fff) > format.infinity(); };
      CHECK(std::equal(best.begin(), best.end(), portable.begin(),
                       [&](uint16_t a, uint16_t b) { return a == b || (is_nan(a) && is_nan(b)); }));
    }
  }
}

TEST(adasums_kernels_give_the_portable_bits) {
  constexpr size_t kCount = 541;
  std::mt19937 random(2);
  for (const DType dtype : {DType::Float32, DType::Float64}) {
    std::vector<char> best = random_array(dtype, kCount, random), portable = best;
    const std::vector<char> other = random_array(dtype, kCount, random);
    const VectorPair a{best.data(), other.data(), kCount, 0.3, 1.7};
    const VectorPair b{portable.data(), other.data(), kCount, 0.3, 1.7};
    const Products x = dot_products(dtype, a), y = kPortableKernels.dot_products(dtype, b);
    CHECK(x.aa == y.aa && x.ab == y.ab && x.bb == y.bb);
    blend(dtype, a);
    kPortableKernels.blend(dtype, b);
    CHECK(best == portable);
  }
}

}  // namespace hpcdl::testing
