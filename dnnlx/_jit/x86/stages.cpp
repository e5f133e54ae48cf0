#include "stages.hpp"

#include <algorithm>

namespace dnnlx {
namespace {

int arity(Op op) {
    switch (op) {
        case OP_INPUT:
        case OP_CONSTANT: return 0;
        case OP_ADD:
        case OP_SUB:
        case OP_MUL:
        case OP_DIV:
        case OP_MIN:
        case OP_MAX: return 2;
        case OP_FMA: return 3;
        case OP_IF_LESS:
        case OP_IF_EQUAL: return 4;
        default: return 1;
    }
}

bool varies(const EpilogueSpec& desc, const Instruction& i) {
    if (i.op != OP_INPUT) return i.op == OP_OUTPUT;
    const int number = static_cast<int>(i.value);
    return !number || desc.operands[number - 1].spread == PER_ROW || desc.operands[number - 1].spread == FULL;
}

}  // namespace

std::vector<Step> link_steps(const EpilogueSpec& desc) {
    std::vector<Step> steps;
    std::vector<int> writer(desc.program.slots);
    for (const Instruction& i : desc.program.code) {
        Step step;
        for (const int slot : {i.a, i.b, i.c, i.d}) step.sources.push_back(writer[slot]);
        step.sources.resize(arity(i.op));
        const auto is_steady_leaf = [&](int source) { return steps[source].steady && steps[source].sources.empty(); };
        step.steady = !varies(desc, i) && std::all_of(step.sources.begin(), step.sources.end(), is_steady_leaf);
        if (i.op != OP_OUTPUT) writer[i.to] = static_cast<int>(steps.size());
        steps.push_back(step);
    }
    return steps;
}

std::vector<Stage> cut_stages(const std::vector<Step>& steps) {
    std::vector<Stage> stages;
    int end = static_cast<int>(steps.size()) - 2, oldest_read = end;
    for (int step = end; step > 0; --step) {
        for (const int source : steps[step].sources) oldest_read = std::min(oldest_read, source);
        if (oldest_read < step - 1) continue;
        stages.insert(stages.begin(), {step - 1, end});
        end = step - 1;
    }
    return stages;
}

void choose_held(std::vector<Step>& steps, Stage stage, int registers) {
    for (int step = stage.start + 1; step <= stage.end; ++step) steps[step].held = steps[step].repeated = false;
    for (const bool computed : {true, false})
        for (int step = stage.start + 1; step <= stage.end; ++step)
            for (const int source : steps[step].sources) {
                Step& value = steps[source];
                if (!steps[step].steady && value.steady && !value.held && value.sources.empty() != computed)
                    value.held = registers-- > 0;
            }
    steps[stage.end].repeated = true;
    for (int step = stage.end; step > stage.start; --step)
        for (const int source : steps[step].sources)
            steps[source].repeated |= steps[step].repeated && !steps[source].held;
}

}  // namespace dnnlx
