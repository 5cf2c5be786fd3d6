/* Checks of indices and divisors: at build time if they are constants, with the shapes if they are
 * sizes, and otherwise in the kernel that reads them. */
#include "base/dtype.h"
#include "base/numbers.h"
#include "lower/formula.h"

#include <inttypes.h>

static void require_valid(kiln_builder *b, kiln_validity rule, kiln_dim x, kiln_dim bound) {
    if (rule == KILN_VALID_DIVISOR) {
        if (kiln_dim_is(x, 0)) kiln_reject(b, KILN_ERROR_MODEL, "an integer is divided by zero");
        if (!kiln_dim_is_constant(x))
            kiln_require_at_most(b, kiln_size(b, 1), kiln_dim_max(x, kiln_dim_times(x, -1)),
                                 "an integer is divided by zero: 1 must be at most its divisor");
        return;
    }
    kiln_dim first = rule == KILN_VALID_INDEX ? kiln_dim_times(bound, -1) : kiln_size(b, 0),
             last = kiln_dim_plus(bound, -1);
    if (kiln_dim_is_constant(x) && kiln_dim_is_constant(bound) &&
        !kiln_is_valid(rule, kiln_dim_usual(x), kiln_dim_usual(bound)))
        kiln_reject(b, KILN_ERROR_MODEL,
                    "an index of %" PRId64 " is out of range: it must be from %" PRId64
                    " to %" PRId64 "; correct the model",
                    kiln_dim_usual(x), kiln_dim_usual(first), kiln_dim_usual(last));
    kiln_require_at_most(b, x, last, "an index is out of range: it must be at most the last one");
    kiln_require_at_most(b, first, x, "an index is out of range: the first must be at most it");
}

static void require_valid_constant(kiln_builder *b, kiln_validity rule, const kiln_value *x,
                                   kiln_dim bound) {
    int64_t count = (int64_t)(x->constant->size / kiln_dtype_size(x->dtype));
    int64_t least = INT64_MAX, greatest = INT64_MIN;
    for (int64_t i = 0; i < count; i++) {
        int64_t element = kiln_load_int(x->dtype, x->constant->data, i);
        if (rule == KILN_VALID_DIVISOR && !element) require_valid(b, rule, kiln_size(b, 0), bound);
        least = kiln_min(least, element);
        greatest = kiln_max(greatest, element);
    }
    if (!count || rule == KILN_VALID_DIVISOR) return;
    require_valid(b, rule, kiln_size(b, least), bound);
    require_valid(b, rule, kiln_size(b, greatest), bound);
}

kiln_value *kiln_validated(kiln_builder *b, kiln_validity rule, kiln_value *x, kiln_dim bound) {
    if (kiln_dtype_is_float(x->dtype) || x->dtype == KILN_BOOL) return x;
    if (x->constant) {
        require_valid_constant(b, rule, x, bound);
        return x;
    }
    const kiln_dim *sizes = kiln_known_sizes(b, x);
    if (sizes) {
        int64_t count = kiln_dim_usual(kiln_element_count(b, x));
        for (int64_t i = 0; i < count; i++) require_valid(b, rule, sizes[i], bound);
        return x;
    }
    kiln_value *in[] = {kiln_cast(b, x, KILN_INT64), NULL};
    in[1] = kiln_size_value(b, KILN_INT64, bound);
    return kiln_apply(b, KILN_OP_VALIDATE, &(kiln_attrs){.validate = {rule}}, in, 2);
}

kiln_value *kiln_look_up(kiln_builder *b, kiln_value *x, kiln_value *indices, int axis) {
    if (axis < x->shape.rank)
        indices = kiln_validated(b, KILN_VALID_INDEX, indices, size_of(x, axis));
    return kiln_gather(b, x, indices, axis);
}
