// What device code may get by way of a header that only host code needs.
#pragma once

#include <gputune_integers.h>
#include <gputune_maths.h>

namespace thrust {}  // for a `using namespace`
