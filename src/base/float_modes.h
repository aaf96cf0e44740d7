// The floating-point modes that every kernel is written for.
#pragma once

#include <cstdint>

#if !defined(__x86_64__) && !defined(__aarch64__)
#include <cfenv>
#endif

namespace oarlock {

/// While it lives, this thread rounds to nearest, keeps subnormals and traps nothing. XLA flushes
/// subnormals on its threads, as does any library linked with -ffast-math.
class StandardFloatModes {
 public:
  StandardFloatModes() { set(standard()); }
  StandardFloatModes(const StandardFloatModes&) = delete;
  StandardFloatModes& operator=(const StandardFloatModes&) = delete;
  ~StandardFloatModes() { set(outer_); }

 private:
  // <cfenv> would cost a tenth of a small call, and reading one register costs next to nothing.
#if defined(__x86_64__)
  using Modes = uint32_t;
  static Modes standard() {
    return 0x1f80;
  }
  static Modes current() {
    constexpr Modes kRaisedFlags = 0x3f;
    return __builtin_ia32_stmxcsr() & ~kRaisedFlags;
  }
  static void set(Modes modes) {
    if (modes != current()) asm volatile("ldmxcsr %0" : : "m"(modes) : "memory");
  }
#elif defined(__aarch64__)
  using Modes = uint64_t;
  static Modes standard() {
    return 0;
  }
  static Modes current() {
    Modes modes = 0;
    asm volatile("mrs %0, fpcr" : "=r"(modes));
    return modes;
  }
  static void set(Modes modes) {
    if (modes != current()) asm volatile("msr fpcr, %0" : : "r"(modes) : "memory");
  }
#else
  using Modes = std::fenv_t;
  static const Modes* standard() {
    return FE_DFL_ENV;
  }
  static Modes current() {
    Modes modes{};
    std::fegetenv(&modes);
    return modes;
  }
  static void set(const Modes* modes) {
    std::fesetenv(modes);
  }
  static void set(const Modes& modes) {
    set(&modes);
  }
#endif

  Modes outer_ = current();
};

}  // namespace oarlock
