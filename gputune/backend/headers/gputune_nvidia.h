// This comes before any of NVIDIA's libraries that use libcu++.
#pragma once

#include <gputune_integers.h>
#include <gputune_libcudacxx.h>

// These two would declare the integers again, if they knew of NVRTC.
#include <nv/target>
#undef __CUDACC_RTC__
#include <cuda_awbarrier_helpers.h>
#include <cuda_pipeline_helpers.h>
#define __CUDACC_RTC__ 1
