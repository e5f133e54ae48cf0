#include "epilogue.hpp"

#include <algorithm>

namespace dnnlx {
namespace {

// Registers that Vec::store takes beside the value.
int store_temporaries(Type type) { return type == BF16 || type == S32 ? 4 : type == S8 || type == S16 ? 3 : 2; }

// With blocks, a tile that is wider than a vector must start where one does.
int64_t place_in_tile(const EpilogueSpec& desc, TileLines lines, int64_t m, int64_t n) {
    const int64_t row = m / lines.rows * lines.stride + m % lines.rows * desc.row_stride;
    return row + (desc.block ? n / desc.block * desc.block_stride + n % desc.block : n);
}

}  // namespace

Epilogue::Epilogue(Generator& g, Vec& vec, const EpilogueSpec& desc, size_t output, const Xbyak::Operand& row,
                   const Xbyak::Operand& column)
    : offset(g.gpr()),
      g(g),
      vec(vec),
      desc(desc),
      steps(link_steps(desc)),
      held(steps.size()),
      dst(g.fetch(g.arg(output + offsetof(Output, dst)))) {
    const auto has = [&](Spread spread) { return reads(whole(), spread); };
    g.mov(offset, desc.row_stride);
    g.imul(offset, row);
    g.add(offset, column);
    g.add(offset, g.arg(output + offsetof(Output, offset)));
    if (desc.block) {
        if (desc.block % vec.lanes) throw Unsupported();
        const Generator::Scope scope(g);
        const Gpr blocks = g.fetch(column);
        g.shr(blocks, __builtin_ctzll(desc.block));
        g.mov(g.spare, desc.block_stride - desc.block);
        g.imul(blocks, g.spare);
        g.add(offset, blocks);
    }
    if (!desc.operands.empty()) operands = g.fetch(g.arg(output + offsetof(Output, operands)));
    if (has(PER_ROW) && has(PER_CALL)) throw Unsupported();
    if (has(PER_ROW) || has(PER_CALL)) row_index = g.fetch(g.arg(output + offsetof(Output, row)));
    if (has(PER_ROW)) g.add(row_index, row);
    if (has(PER_COLUMN)) {
        column_index = g.fetch(g.arg(output + offsetof(Output, column)));
        g.add(column_index, column);
    }
}

bool Epilogue::reads(Stage stage, Spread spread) const {
    const auto code = desc.program.code.begin();
    return std::any_of(code + stage.start + 1, code + stage.end + 1, [&](const Instruction& i) {
        return i.op == OP_INPUT && desc.operands[static_cast<size_t>(i.value) - 1].spread == spread;
    });
}

int64_t Epilogue::place(int64_t m, int64_t n) const { return place_in_tile(desc, lines, corner.m + m, corner.n + n); }

RegExp Epilogue::address(const Gpr& base, const Gpr& index, int64_t more, Type type) const {
    return base + index * size_of(type) + more * size_of(type);
}

void Epilogue::load_operand(int number, const Reg& to, bool integer, int64_t m, int64_t n, bool tail) {
    const auto [type, spread] = desc.operands[number];
    const Gpr base = g.spare;
    g.mov(base, g.ptr[operands + 8 * number]);
    switch (spread) {
        case SCALAR: return vec.broadcast(to, base, type, integer);
        case PER_COLUMN:
            vec.load(to, address(base, column_index, corner.n + n, type), type, integer, tail || lines.paired);
            return lines.paired ? vec.repeat_part(to, to, 0, 2) : void();
        case PER_ROW: return vec.broadcast(to, address(base, row_index, corner.m + m, type), type, integer);
        case PER_CALL: return vec.broadcast(to, address(base, row_index, 0, type), type, integer);
        case FULL: return vec.load(to, address(base, offset, place(m, n), type), type, integer, tail);
    }
}

// A steady value, made from nothing.
void Epilogue::make_steady(int step, const Reg& to, int64_t n, bool tail) {
    const Generator::Scope scope(g);
    const Instruction& i = desc.program.code[step];
    if (i.op == OP_INPUT) return load_operand(static_cast<int>(i.value) - 1, to, i.integer, 0, n, tail);
    Sources sources;
    for (size_t k = 0; k < steps[step].sources.size(); ++k) {
        sources[k] = k ? g.reg() : to;
        make_steady(steps[step].sources[k], sources[k], n, tail);
    }
    emit_arithmetic(g, vec, i, to, sources);
}

void Epilogue::hold(Stage stage, int64_t n, bool tail, int registers) {
    choose_held(steps, stage, registers);
    for (int step = stage.start + 1; step <= stage.end; ++step)
        if (steps[step].held) make_steady(step, held[step] = g.reg(), n, tail);
}

void Epilogue::hold(bool tail, int reserved) { hold(whole(), 0, tail, g.free_regs() - desc.program.slots - reserved); }

// `value` goes in and comes out.
void Epilogue::run(Stage stage, const Reg& value, int64_t m, int64_t n, bool tail) {
    const Generator::Scope scope(g);
    const auto& code = desc.program.code;
    std::map<int, Reg> slots{{code[stage.start].to, value}};
    const auto place = [&](int step) {
        if (steps[step].held) return held[step];
        return slots.count(code[step].to) ? slots[code[step].to] : slots[code[step].to] = g.reg();
    };
    for (int step = stage.start + 1; step <= stage.end; ++step) {
        if (!steps[step].repeated) continue;
        const Instruction& i = code[step];
        const Reg to = step == stage.end ? value : place(step);
        Sources sources;
        std::transform(steps[step].sources.begin(), steps[step].sources.end(), sources.begin(), place);
        if (i.op == OP_INPUT) load_operand(static_cast<int>(i.value) - 1, to, i.integer, m, n, tail);
        emit_arithmetic(g, vec, i, to, sources);
    }
}

void Epilogue::store(const Reg& sum, int64_t m, int64_t n, bool tail) {
    run(whole(), sum, m, n, tail);
    const RegExp to = address(dst, offset, place(m, n), desc.dst_type);
    vec.store(to, sum, desc.dst_type, desc.program.code.back().integer, tail, desc.stream);
}

// Vectors of a narrow type are packed together: neighbours into one store, and the others too with AVX2, which takes
// several steps to narrow one alone.
void Epilogue::store_values(const Tile& values, int first_row, int end) {
    const Type type = desc.dst_type;
    const bool integer = desc.program.code.back().integer;
    const int count = vec.packed_count(type);
    std::vector<RegExp> places;
    std::vector<Reg> apart;
    const auto flush = [&] {
        if (apart.size() == 1) vec.store(places[0], apart[0], type, integer, false, desc.stream);
        if (apart.size() > 1) vec.store_apart(places, apart, type, integer);
        places.clear(), apart.clear();
    };
    for (int m = first_row; m < end; ++m)
        for (int v = 0; v < values.vectors; ++v) {
            const RegExp to = address(dst, offset, place(m, v * vec.lanes), type);
            if (values.is_tail(v)) {
                vec.store(to, values(m, v), type, integer, true, desc.stream);
            } else if (count > 1 && !desc.block && v + count <= values.vectors - values.tail) {
                vec.store_packed(to, {&values(m, v), &values(m, v) + count}, type, integer, desc.stream);
                v += count - 1;
            } else {
                places.push_back(to), apart.push_back(values(m, v));
                if (g.isa >= AVX512 || static_cast<int>(apart.size()) == count) flush();
            }
        }
    flush();
}

// Stage by stage, so that neighbouring instructions do not wait for each other; column by column, so that rows share.
void Epilogue::store_part(const Tile& sums, int part, int parts) {
    const int spare = g.free_regs() - desc.program.slots;
    const std::vector<Stage> stages = cut_stages(steps);
    const size_t early = std::max(parts - 1, 1);  // the stores are work enough for the last part
    for (size_t i = part * stages.size() / early; i < std::min((part + 1) * stages.size() / early, stages.size());
         ++i) {
        const Stage stage = stages[i];
        const int together = reads(stage, PER_COLUMN) ? 1 : sums.vectors;
        for (int first = 0; first < sums.vectors; first += together) {
            const Generator::Scope scope(g);
            hold(stage, first * vec.lanes, sums.is_tail(first), sums.rows * together > 1 ? spare : 0);
            for (int v = first; v < first + together; ++v)
                for (int m = 0; m < sums.rows; ++m) run(stage, sums(m, v), m, v * vec.lanes, sums.is_tail(v));
        }
    }
    choose_held(steps, whole(), 0);
    if (part == parts - 1) store_values(sums, 0, sums.rows);
}

int Epilogue::temporaries() const { return std::max(desc.program.slots, store_temporaries(desc.dst_type)); }

bool Epilogue::runs_in_registers(int taken) const {
    return desc.program.code.size() <= LONGEST_EPILOGUE && temporaries() + taken <= g.free_regs();
}

void Epilogue::store(const Tile& sums, const Gpr* rows) {
    const Generator::Scope scope(g);
    Label done;
    const auto count_row = [&] {
        if (!rows) return;
        g.dec(*rows);
        g.jz(done);
    };
    if (!runs_in_registers(0)) {
        store_spilled(sums, count_row);
    } else if (rows) {
        for (int m = 0; m < sums.rows; ++m) {
            for (int v = 0; v < sums.vectors; ++v) run(whole(), sums(m, v), m, v * vec.lanes, sums.is_tail(v));
            store_values(sums, m, m + 1);
            count_row();
        }
    } else {
        store_part(sums, 0, 1);
    }
    g.L(done);
}

// The tile rests on the stack, which frees its registers, and one row's code runs in a loop.
void Epilogue::store_spilled(const Tile& sums, const std::function<void()>& count_row) {
    const RegExp spilled = g.local(g.vector_bytes * sums.regs.size());
    for (size_t i = 0; i < sums.regs.size(); ++i) {
        vec.store_bits(spilled + i * g.vector_bytes, sums.regs[i]);
        g.release(sums.regs[i]);
    }
    const Reg sum = g.reg();
    const Gpr next = g.gpr();
    g.lea(next, g.ptr[spilled]);
    const Address left_in_line = g.variable();
    if (lines.rows < sums.rows) g.mov(left_in_line, lines.rows);
    const Label top = g.L();
    for (int v = 0; v < sums.vectors; ++v) {
        vec.load_bits(sum, next + v * g.vector_bytes);
        store(sum, 0, v * vec.lanes, sums.is_tail(v));
    }
    count_row();
    g.advance(offset, desc.row_stride);
    if (Label same_line; lines.rows < sums.rows) {
        g.dec(left_in_line);
        g.jnz(same_line);
        g.mov(left_in_line, lines.rows);
        g.advance(offset, lines.stride - lines.rows * desc.row_stride);
        g.L(same_line);
    }
    if (reads(whole(), PER_ROW)) g.inc(row_index);
    g.add(next, sums.vectors * g.vector_bytes);
    g.lea(g.spare, g.ptr[spilled + g.vector_bytes * sums.regs.size()]);
    g.cmp(next, g.spare);
    g.jb(top);
}

void Epilogue::advance(int columns) {
    g.add(offset, columns);
    if (reads(whole(), PER_COLUMN)) g.add(column_index, columns);
}

void Epilogue::move_along(const Gpr& columns, int sign) {
    sign > 0 ? g.add(offset, columns) : g.sub(offset, columns);
    if (reads(whole(), PER_COLUMN)) sign > 0 ? g.add(column_index, columns) : g.sub(column_index, columns);
}

RegExp Epilogue::locate(ResultSized tensor) {
    if (tensor.operand == ResultSized::RESULT) return address(dst, offset, 0, tensor.type);
    g.mov(g.spare, g.ptr[operands + 8 * tensor.operand]);
    return address(g.spare, offset, 0, tensor.type);
}

void Epilogue::prefetch(int rows, int columns, int64_t ahead) {
    for (const ResultSized tensor : worth_prefetching(desc)) {
        const RegExp at = locate(tensor) + (place(0, 0) + ahead / size_of(desc.dst_type)) * size_of(tensor.type);
        prefetch_tile(g, desc, lines, at, tensor.type, rows, columns);
    }
}

std::vector<ResultSized> worth_prefetching(const EpilogueSpec& desc) {
    std::vector<ResultSized> tensors;
    if (!desc.stream) tensors.push_back({ResultSized::RESULT, desc.dst_type});
    for (size_t i = 0; i < desc.operands.size(); ++i)
        if (desc.operands[i].spread == FULL) tensors.push_back({static_cast<int>(i), desc.operands[i].type});
    return tensors;
}

void prefetch_tile(Generator& g, const EpilogueSpec& desc, TileLines lines, const RegExp& at, Type type, int rows,
                   int columns) {
    for (int m = 0; m < rows; ++m)
        for (int n = 0; n < columns; n += desc.block ? static_cast<int>(desc.block) : 64 / size_of(type))
            g.prefetcht1(g.ptr[at + place_in_tile(desc, lines, m, n) * size_of(type)]);
}

}  // namespace dnnlx
