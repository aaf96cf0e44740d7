// The table of functions that a library gets.
#pragma once

#include "oarlock/abi.h"

namespace oarlock::plugins {

const OarlockHost& host();

}  // namespace oarlock::plugins
