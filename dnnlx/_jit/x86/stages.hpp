// Cuts an epilogue into stages that a tile's vectors take in turn, and finds what they can share in registers.
#pragma once

#include "dnnlx/program.hpp"

namespace dnnlx {

// One for each instruction of the program.
struct Step {
    std::vector<int> sources;  // the steps whose values it reads
    bool steady = false;       // the same in every row, and at most one operation from its operands
    bool held = false;         // made once, in a register of its own
    bool repeated = true;      // emitted for each row
};

// The steps (start, end]. No value but that of `start` lives into it, and none but that of `end` beyond it.
struct Stage {
    int start, end;
};

std::vector<Step> link_steps(const EpilogueSpec& desc);
std::vector<Stage> cut_stages(const std::vector<Step>& steps);
// Holds the stage's steady values, as far as `registers` go.
void choose_held(std::vector<Step>& steps, Stage stage, int registers);

}  // namespace dnnlx
