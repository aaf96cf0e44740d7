target_sources(oarlock PRIVATE
  backends.cc
  attention/group_planner.cc
  attention/key_union.cc
  attention/plan.cc
  attention/schedule.cc
  elementwise/backward.cc
  elementwise/combine_lines.cc
  elementwise/combine_rows.cc
  elementwise/compute.cc
  elementwise/forward.cc
  elementwise/intersect_repeated.cc
  elementwise/keep_pattern.cc
  elementwise/merge_patterns.cc
  elementwise/pair_blocks.cc
  elementwise/sums.cc
  elementwise/tiles.cc
  inverse/backward.cc
  inverse/blocked.cc
  inverse/forward.cc
  inverse/second_look.cc
  inverse/singularity.cc
  inverse/structure.cc
  linear/backward.cc
  linear/blocking.cc
  linear/driver.cc
  linear/packing.cc)

set(with_dot_products kernels.cc linear/micro_kernels.cc)
oarlock_add_simd_sources(oarlock "${oarlock_dot_product_sets}" ${with_dot_products})
oarlock_add_simd_sources(oarlock "${oarlock_instruction_sets}"
  ${with_dot_products}
  attention/backward.cc
  attention/forward.cc
  elementwise/micro_kernels.cc
  inverse/micro_kernels.cc
  linear/operands.cc
  linear/results.cc)
