#pragma once

#include "backends/cpu/target.h"
#include "oarlock/operator.h"

OARLOCK_BEGIN_TARGET

template <class Storage>
void attention_forward(const KernelCall& call);

template <class Storage>
void attention_backward(const KernelCall& call);

OARLOCK_END_TARGET
