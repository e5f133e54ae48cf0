// Makes one oneDNN primitive or LIBXSMM kernel on random data, to be timed with no framework in between.
// Weights are packed beforehand and no reorder is counted: this is each peer at its best.
#include <libxsmm.h>

#include <functional>
#include <oneapi/dnnl/dnnl.hpp>
#include <random>
#include <string>

using namespace dnnl;
using Type = memory::data_type;
using Tag = memory::format_tag;
using Dims = memory::dims;
using Arguments = std::unordered_map<int, memory>;
using Job = std::function<void()>;
using Text = const char*;
using List = const int64_t*;  // its length, and then its values

namespace {

const engine cpu(engine::kind::cpu, 0);
stream queue(cpu);

Dims dims(List list) { return Dims(list + 1, list + 1 + list[0]); }

Type type_of(std::string name) {
    const std::unordered_map<std::string, Type> types = {
        {"f32", Type::f32}, {"bf16", Type::bf16}, {"f16", Type::f16}, {"u8", Type::u8}};
    return types.at(name);
}

memory::desc image(List shape, Text type, std::string layout) {
    const Tag last[] = {Tag::nwc, Tag::nhwc, Tag::ndhwc}, first[] = {Tag::ncw, Tag::nchw, Tag::ncdhw},
              by8[] = {Tag::nCw8c, Tag::nChw8c, Tag::nCdhw8c}, by16[] = {Tag::nCw16c, Tag::nChw16c, Tag::nCdhw16c};
    const Tag* tags = layout == "last" ? last : layout == "first" ? first : layout == "by8" ? by8 : by16;
    return {dims(shape), type_of(type), layout == "any" ? Tag::any : tags[shape[0] - 3]};
}

template <class T>
void fill(const memory& m, T least, T step, int values) {
    std::minstd_rand random(1);
    auto* data = static_cast<T*>(m.get_data_handle());
    const size_t count = m.get_desc().get_size() / sizeof(T), period = 10007;
    for (size_t i = 0; i < count; ++i) data[i] = i < period ? least + step * (random() % values) : data[i - period];
}

memory filled(const memory::desc& desc) {
    const memory m(desc, cpu);
    const Type type = desc.get_data_type();
    if (type == Type::f32) {
        fill<float>(m, 0.5f, 0.001f, 1000);
    } else if (type == Type::bf16 || type == Type::f16) {
        fill<uint16_t>(m, 0x3c00, 1, 256);
    } else {
        fill<uint8_t>(m, 0, 1, 64);
    }
    return m;
}

// Allocates whatever the primitive takes that is not among `arguments`.
Arguments completed(const primitive_desc_base& desc, Arguments arguments) {
    for (int name : {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_BIAS, DNNL_ARG_DST, DNNL_ARG_WORKSPACE, DNNL_ARG_DIFF_SRC,
                     DNNL_ARG_DIFF_WEIGHTS, DNNL_ARG_DIFF_BIAS, DNNL_ARG_DIFF_DST}) {
        const auto tensor = desc.query_md(query::exec_arg_md, name);
        if (tensor.get_size() && !arguments.count(name)) arguments[name] = filled(tensor);
    }
    return arguments;
}

Job* job(const primitive_desc_base& desc, Arguments given = {}) {
    return new Job([step = primitive(desc.get()), arguments = completed(desc, given)] {
        step.execute(queue, arguments);
        queue.wait();
    });
}

// A backward pass reads the workspace that a forward pass has left.
Job* job_after(const primitive_desc_base& forward, const primitive_desc_base& backward) {
    const auto arguments = completed(forward, {});
    primitive(forward.get()).execute(queue, arguments);
    queue.wait();
    Arguments kept;
    if (arguments.count(DNNL_ARG_WORKSPACE)) kept[DNNL_ARG_WORKSPACE] = arguments.at(DNNL_ARG_WORKSPACE);
    return job(backward, kept);
}

prop_kind kind(std::string step) { return step == "fwd" ? prop_kind::forward_inference : prop_kind::forward_training; }

}  // namespace

// Each maker returns null for a problem that the peer does not solve.
extern "C" {

Job* conv(Text step, Text type, Text layout, List x_shape, List w_shape, List y_shape, List padding, int64_t stride,
          int64_t dilation, int64_t groups) try {
    const bool quantized = type_of(type) == Type::u8;
    const auto x = image(x_shape, type, layout), y = image(y_shape, type, layout);
    const Dims pads = dims(padding), strides(pads.size(), stride), gaps(pads.size(), dilation - 1);
    Dims w_dims = dims(w_shape);
    const memory::desc bias({w_dims[0]}, Type::f32, Tag::a);
    w_dims[0] /= groups;
    if (groups > 1) w_dims.insert(w_dims.begin(), groups);
    const memory::desc w(w_dims, quantized ? Type::s8 : type_of(type), Tag::any);
    primitive_attr scales;
    if (quantized) scales.set_scales_mask(DNNL_ARG_WEIGHTS, groups > 1 ? 3 : 1);
    const auto how = algorithm::convolution_direct;
    const convolution_forward::primitive_desc forward(cpu, kind(step), how, x, w, bias, y, strides, gaps, pads, pads,
                                                      scales);
    if (quantized) return job(forward, {{DNNL_ARG_ATTR_SCALES | DNNL_ARG_WEIGHTS, filled(bias)}});
    if (std::string(step) == "fwd") return job(forward);
    if (std::string(step) == "bwd_w")
        return job(
            convolution_backward_weights::primitive_desc(cpu, how, x, w, bias, y, strides, gaps, pads, pads, forward));
    return job(convolution_backward_data::primitive_desc(cpu, how, x, w, y, strides, gaps, pads, pads, forward));
} catch (const error&) {
    return nullptr;
}

Job* lrn(Text step, Text type, Text layout, List shape, int64_t window, double beta) try {
    const auto x = image(shape, type, layout);
    const auto how = algorithm::lrn_across_channels;
    const lrn_forward::primitive_desc forward(cpu, kind(step), how, x, x, window, 1, beta, 1);
    if (std::string(step) == "fwd") return job(forward);
    return job_after(forward, lrn_backward::primitive_desc(cpu, how, x, x, x, window, 1, beta, 1, forward));
} catch (const error&) {
    return nullptr;
}

Job* resample(Text step, Text type, Text layout, List x_shape, List y_shape, int64_t linear) try {
    const auto x = image(x_shape, type, layout), y = image(y_shape, type, layout);
    const auto how = linear ? algorithm::resampling_linear : algorithm::resampling_nearest;
    const resampling_forward::primitive_desc forward(cpu, kind(step), how, x, y);
    if (std::string(step) == "fwd") return job(forward);
    return job(resampling_backward::primitive_desc(cpu, how, x, y, forward));
} catch (const error&) {
    return nullptr;
}

Job* pool(Text step, Text type, Text layout, List x_shape, List y_shape, int64_t window, int64_t stride, int64_t pad,
          int64_t maximum) try {
    const auto x = image(x_shape, type, layout), y = image(y_shape, type, layout);
    const size_t axes = x_shape[0] - 2;
    const Dims size(axes, window), strides(axes, stride), pads(axes, pad), gaps(axes, 0);
    const auto how = maximum ? algorithm::pooling_max : algorithm::pooling_avg_exclude_padding;
    const pooling_forward::primitive_desc forward(cpu, kind(step), how, x, y, strides, size, gaps, pads, pads);
    if (std::string(step) == "fwd") return job(forward);
    return job_after(forward,
                     pooling_backward::primitive_desc(cpu, how, x, y, strides, size, gaps, pads, pads, forward));
} catch (const error&) {
    return nullptr;
}

Job* transpose(Text type, Text from, Text to, List shape) try {
    const auto x = image(shape, type, from), y = image(shape, type, to);
    return job(reorder::primitive_desc(cpu, x, cpu, y));
} catch (const error&) {
    return nullptr;
}

Job* gemm(Text type, int64_t batch, int64_t m, int64_t n, int64_t k, int64_t packed) try {
    const Type t = type_of(type);
    const bool quantized = t == Type::u8;
    const memory::desc a({batch, m, k}, t, Tag::abc), c({batch, m, n}, quantized ? Type::s32 : t, Tag::abc),
        b({batch, k, n}, quantized ? Type::s8 : t, packed ? Tag::any : Tag::abc);
    return job(matmul::primitive_desc(cpu, a, b, c));
} catch (const error&) {
    return nullptr;
}

// LIBXSMM is column-major, so row-major C = A B is its C' = B' A'.
Job* brgemm(int64_t batch, int64_t m, int64_t n, int64_t k) {
    const float beta = 0;
    const int prefetch = LIBXSMM_GEMM_PREFETCH_NONE;
    const auto kernel = libxsmm_smmdispatch_reducebatch_strd(n, m, k, 4 * k * n, 4 * m * k, nullptr, nullptr, nullptr,
                                                             nullptr, &beta, nullptr, &prefetch);
    if (!kernel) return nullptr;
    const auto matrix = [](int64_t size) { return filled({{size}, Type::f32, Tag::a}); };
    const auto data = [](const memory& buffer) { return static_cast<float*>(buffer.get_data_handle()); };
    const auto a = matrix(batch * m * k), b = matrix(batch * k * n), c = matrix(m * n);
    const unsigned long long count = batch;
    return new Job(
        [=, kept = std::vector{a, b, c}, pa = data(a), pb = data(b), pc = data(c)] { kernel(pb, pa, pc, &count); });
}

void run(Job* made) { (*made)(); }
void destroy(Job* made) { delete made; }
}
