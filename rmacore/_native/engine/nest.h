/* The fast path for two forms of strides alone: one nest of loops, run in the best order. */
#pragma once

#include "cast.h"

/* Copies and returns true, unless a form is irregular or the two share no nest. */
bool nest_copy(Place target, Place source, int64_t nbytes, bool streaming);
/* The same with a cast, for which `nbytes` and both starts count bytes of the narrower type. */
bool nest_cast(Place target, Place source, int64_t nbytes, const Cast *cast);
