/* Anchors that have no kernel of their own: loop nests around the reference evaluation. */
#include "cpu/plain.h"
#include "cpu/term.h"

enum { CYCLES_PER_ELEMENT = 10 };

static void make(kiln_cpu_maker *m, const kiln_cpu_offer *offer) {
    (void)offer;
    const kiln_node *node = m->group->anchor;
    size_t count = node->in_count + node->out_count;
    kiln_address *addresses = KILN_NEW(m->arena, kiln_address, count);
    for (size_t i = 0; i < count; i++) {
        bool is_operand = i < node->in_count;
        const kiln_value *value = is_operand ? node->in[i] : node->out[i - node->in_count];
        kiln_view view = (is_operand ? kiln_term_resident : kiln_term_destination)(
            m, value, value->dtype, NULL, value->shape.rank);
        addresses[i] = kiln_cpu_view_address(&view, value->dtype);
    }
    kiln_cpu_add_evaluation(m->out, node, addresses);
    kiln_term_store_outputs(m);
}

void kiln_cpu_offer_rare(kiln_cpu_survey *survey) {
    const kiln_node *node = survey->group->anchor;
    if (kiln_cpu_has_plain_product(node)) return;
    double elements = kiln_cpu_count_of(survey, node->in[0]);
    kiln_cpu_offer_add(survey,
                       (kiln_cpu_offer){KILN_CPU_REFERENCE, elements * CYCLES_PER_ELEMENT, make});
}
