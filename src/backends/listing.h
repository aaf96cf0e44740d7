#pragma once

/// A line in a back end's list. It declares add_NAME, which a source defines, and calls it.
#define OARLOCK_ADD(name, to)    \
  void add_##name(decltype(to)); \
  add_##name(to)
