// The whole interface for programs. An extension includes extension.h instead.
#pragma once

#include "oarlock/any_array.h"
#include "oarlock/attention.h"
#include "oarlock/check.h"
#include "oarlock/device.h"
#include "oarlock/elementwise.h"
#include "oarlock/error.h"
#include "oarlock/inverse.h"
#include "oarlock/library.h"
#include "oarlock/linear.h"
#include "oarlock/operator.h"
#include "oarlock/packed_weight.h"
#include "oarlock/pattern.h"
#include "oarlock/registry.h"
#include "oarlock/runtime.h"
#include "oarlock/sparse.h"
#include "oarlock/tensor.h"
