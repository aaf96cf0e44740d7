// Element types.
#pragma once

#include <cstdint>
#include <cstdio>
#include <string>
#include <type_traits>

namespace oarlock {

struct DType {
  /// The numbers are DLPack's.
  enum class Kind : uint8_t {
    kInt = 0,
    kUInt = 1,
    kFloat = 2,
    kBFloat = 4,
    kComplex = 5,
    kBool = 6
  };

  Kind kind = Kind::kFloat;
  uint8_t bits = 32;

  [[nodiscard]] constexpr int64_t bytes() const { return bits / 8; }
  [[nodiscard]] constexpr bool is_integer() const {
    return kind == Kind::kInt || kind == Kind::kUInt;
  }
  constexpr bool operator==(const DType&) const = default;
};

// half.h defines these.
struct Float16;
struct BFloat16;

template <class T>
constexpr DType dtype_of() {
  constexpr bool kIsComplex = requires(T value) {
    value.imag();
  };
  constexpr bool kIsFloat16 = std::is_same_v<std::remove_cv_t<T>, Float16>;
  constexpr bool kIsBFloat16 = std::is_same_v<std::remove_cv_t<T>, BFloat16>;
  static_assert(std::is_arithmetic_v<T> || kIsComplex || kIsFloat16 || kIsBFloat16,
                "a tensor holds numbers");
  constexpr auto kBits = static_cast<uint8_t>(8 * sizeof(T));
  if (kIsComplex) return {DType::Kind::kComplex, kBits};
  if (std::is_same_v<std::remove_cv_t<T>, bool>) return {DType::Kind::kBool, kBits};
  if (kIsBFloat16) return {DType::Kind::kBFloat, kBits};
  if (std::is_floating_point_v<T> || kIsFloat16) return {DType::Kind::kFloat, kBits};
  return {std::is_signed_v<T> ? DType::Kind::kInt : DType::Kind::kUInt, kBits};
}

inline constexpr DType kBool = dtype_of<bool>();
inline constexpr DType kInt32 = dtype_of<int32_t>();
inline constexpr DType kInt64 = dtype_of<int64_t>();
inline constexpr DType kFloat16{DType::Kind::kFloat, 16};
inline constexpr DType kBFloat16{DType::Kind::kBFloat, 16};
inline constexpr DType kFloat32 = dtype_of<float>();
inline constexpr DType kFloat64 = dtype_of<double>();
inline constexpr DType kComplex64{DType::Kind::kComplex, 64};
inline constexpr DType kComplex128{DType::Kind::kComplex, 128};

/// NumPy's name for the type, such as "float32".
[[gnu::cold]] inline std::string to_string(DType dtype) {
  constexpr const char* kNames[] = {"int", "uint", "float", "opaque", "bfloat", "complex"};
  if (dtype.kind == DType::Kind::kBool) return "bool";
  const auto code = static_cast<unsigned>(dtype.kind);
  char text[24];
  if (dtype.kind > DType::Kind::kBool) {
    std::snprintf(text, sizeof(text), "DLPack type %u", code);
  } else {
    std::snprintf(text, sizeof(text), "%s%d", kNames[code], dtype.bits);
  }
  return text;
}

}  // namespace oarlock
