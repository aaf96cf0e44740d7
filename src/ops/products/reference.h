// The references and the cases of the sparse products.
#pragma once

#include "core/call.h"
#include "ops/kit/case.h"

namespace oarlock::products {

// The two products share these.
void reference_product(Call& call);
void reference_product_backward(Call& call);

void reference_sum(Call& call);
void reference_sum_backward(Call& call);

void matmul_cases(std::string_view op, DType dtype, const VisitCase& visit);
void sampled_cases(std::string_view op, DType dtype, const VisitCase& visit);
void sum_cases(std::string_view op, DType dtype, const VisitCase& visit);

}  // namespace oarlock::products
