#pragma once

// OARLOCK_API marks what a shared build of the library exports.
#if !defined(OARLOCK_SHARED)
#define OARLOCK_API
#elif !defined(_WIN32)
#define OARLOCK_API __attribute__((visibility("default")))
#elif defined(OARLOCK_BUILDING)
#define OARLOCK_API __declspec(dllexport)
#else
#define OARLOCK_API __declspec(dllimport)
#endif
