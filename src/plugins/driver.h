// A plug-in's table of functions, as a Driver.
#pragma once

#include <memory>

#include "core/drivers.h"
#include "oarlock/abi.h"

namespace oarlock::plugins {

/// Throws if the table lacks anything.
std::unique_ptr<const Driver> make_driver(const OarlockDriver& table);

}  // namespace oarlock::plugins
