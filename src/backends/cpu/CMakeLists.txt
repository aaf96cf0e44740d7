target_sources(oarlock PRIVATE
  backends.cc
  attention/group_planner.cc
  attention/key_union.cc
  attention/plan.cc
  attention/schedule.cc)

oarlock_add_simd_sources(oarlock
  kernels.cc
  attention/backward.cc
  attention/forward.cc)
