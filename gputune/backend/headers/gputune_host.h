// What takes the place of a header that only host code needs. implied.py adds what device code got by way of it.
#pragma once

#include <gputune_maths.h>

namespace thrust {}  // for a `using namespace`
