// Lets the CPU plugin import a compiled model that has paged attention.
//
// The plugin needs the numbers and sizes of the attention's heads. They are in the node's runtime
// information, which an export leaves out. So an operation that copies the attention's output
// carries them through the export as attributes. An import hands them back, and drops the copy.
#pragma once

#include <openvino/core/op_extension.hpp>
#include <openvino/op/op.hpp>

namespace ovswap {

class HeadSizes : public ov::op::Op {
public:
    OPENVINO_OP("HeadSizes", "ovswap");

    std::map<std::string, int64_t> sizes = {
        {"num_k_heads", 0}, {"k_head_size", 0}, {"num_v_heads", 0}, {"v_head_size", 0}};

    bool visit_attributes(ov::AttributeVisitor& visitor) override {
        for (auto& [name, size] : sizes) visitor.on_attribute(name, size);
        return true;
    }

    void validate_and_infer_types() override {
        set_output_type(0, get_input_element_type(0), get_input_partial_shape(0));
    }

    std::shared_ptr<ov::Node> clone_with_new_inputs(const ov::OutputVector& inputs) const override {
        const auto clone = std::make_shared<HeadSizes>();
        clone->sizes = sizes;
        clone->set_arguments(inputs);
        clone->validate_and_infer_types();
        return clone;
    }

    bool has_evaluate() const override { return true; }

    bool evaluate(ov::TensorVector& outputs, const ov::TensorVector& inputs) const override {
        inputs[0].copy_to(outputs[0]);
        return true;
    }
};

class HeadSizesExtension : public ov::OpExtension<HeadSizes> {
public:
    ov::OutputVector create(const ov::OutputVector& inputs,
                            ov::AttributeVisitor& visitor) const override {
        ov::RTMap& information = inputs.at(0).get_node()->get_rt_info();
        if (information.count("k_head_size")) return OpExtension::create(inputs, visitor);
        information.clear();  // The importer goes on to add this layer's, and refuses a name twice.
        HeadSizes carried;
        carried.visit_attributes(visitor);
        for (const auto& [name, size] : carried.sizes)
            information[name] = static_cast<size_t>(size);
        return inputs;
    }
};

}  // namespace ovswap
