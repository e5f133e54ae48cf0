// What normalization's two generators share.
#pragma once

#include "dnnlx/lrn.hpp"
#include "vec.hpp"

namespace dnnlx {

// Prefetches the share of LrnSpec::ahead that goes with so many vectors.
void fetch_ahead(Generator& g, const LrnSpec& s, double vectors);

Kernel generate_doubling(Isa isa, const LrnSpec& spec);

}  // namespace dnnlx
