#include "base/dtype.h"
#include "base/numbers.h"
#include "cpu/nest.h"

/* One block, as the instructions see it. */
typedef struct {
    const kiln_nest *nest;
    int64_t at[KILN_MAX_RANK], rows, columns;
    kiln_block_operand source, *registers;
    char *memory;
} block;

static int64_t offset_in(const block *b, const kiln_nest_place *place) {
    int64_t offset = b->at[0] * place->stride[0] + b->at[1] * place->stride[1];
    for (int axis = 2; axis < b->nest->rank; axis++) offset += b->at[axis] * place->stride[axis];
    return offset;
}

static char *address(const block *b, const kiln_nest_place *place) {
    return place->data + offset_in(b, place);
}

static kiln_block_operand load(const block *b, const kiln_nest_instruction *step, char *own) {
    const kiln_nest_place *place = &b->nest->places[step->from];
    const char *from = address(b, place);
    int64_t size = step->element_bytes, along = place->stride[0], down = place->stride[1];
    if (along == size || b->columns == 1) return (kiln_block_operand){from, down, 1};
    int64_t pitch = (along ? b->columns : KILN_MOST_LANES) * size;
    b->nest->copy->block(&(kiln_block_copy){own, from, pitch, size, down, along, down ? b->rows : 1,
                                            along ? b->columns : KILN_MOST_LANES, size});
    return (kiln_block_operand){own, down ? pitch : 0, along != 0};
}

static int64_t looked_up(const kiln_nest_place *lookup, const char *at) {
    int64_t index = *(const int64_t *)at;
    if (index < 0) index += lookup->lookup_size;
    return kiln_max(0, kiln_min(index, lookup->lookup_size - 1)) * lookup->lookup_stride;
}

static void add_lookups(const kiln_nest_place lookup, const char *indices, int64_t step,
                        int64_t count, int64_t *offsets) {
    for (int64_t i = 0; i < count; i++, indices += step) offsets[i] += looked_up(&lookup, indices);
}

/* Where each of a block's rows begins, by the lookups that do not vary along it. */
static void locate_rows(const block *b, const kiln_nest_instruction *step, int64_t *offsets) {
    const kiln_nest_place *place = &b->nest->places[step->from];
    const int64_t rows = b->rows, down = place->stride[1];
    for (int64_t row = 0; row < rows; row++) offsets[row] = row * down;
    for (const kiln_nest_place *lookup = place + 1; lookup <= place + step->lookup_count; lookup++)
        if (!lookup->stride[0])
            add_lookups(*lookup, address(b, lookup), lookup->stride[1], rows, offsets);
}

static void locate_columns(const block *b, const kiln_nest_instruction *step, int64_t row,
                           int64_t *offsets) {
    const kiln_nest_place *place = &b->nest->places[step->from];
    const int64_t columns = b->columns, along = place->stride[0];
    for (int64_t column = 0; column < columns; column++) offsets[column] = column * along;
    for (const kiln_nest_place *lookup = place + 1; lookup <= place + step->lookup_count; lookup++)
        if (lookup->stride[0])
            add_lookups(*lookup, address(b, lookup) + row * lookup->stride[1], lookup->stride[0],
                        columns, offsets);
}

static void gather(const block *b, const kiln_nest_instruction *step, char *to, int64_t to_pitch) {
    const kiln_nest_place *place = &b->nest->places[step->from];
    bool by_element = false, rows_differ = false;
    for (const kiln_nest_place *lookup = place + 1; lookup <= place + step->lookup_count;
         lookup++) {
        if (!lookup->lookup_size) return; /* there is nothing to read */
        by_element |= lookup->stride[0] != 0;
        rows_differ |= lookup->stride[0] && lookup->stride[1];
    }
    const char *from = address(b, place);
    int64_t size = step->element_bytes, rows[KILN_NEST_BLOCK], columns[KILN_NEST_BLOCK];
    locate_rows(b, step, rows);
    if (!by_element && place->stride[0] == size) {
        b->nest->copy->pick_rows(to, to_pitch, from, rows, b->rows, b->columns * size);
        return;
    }
    int64_t sharing = rows_differ ? 1 : b->rows;
    for (int64_t row = 0; row < b->rows; row += sharing) {
        locate_columns(b, step, row, columns);
        b->nest->copy->pick(&(kiln_block_pick){to + row * to_pitch, from, rows + row, columns,
                                               to_pitch, sharing, b->columns, size});
    }
}

static void convert(const kiln_nest_instruction *step, const kiln_cpu_block *work) {
    const kiln_block_operand *in = work->in[0];
    int64_t run = in->step ? work->columns : KILN_MOST_LANES;
    for (int64_t row = 0; row < work->rows; row++)
        for (int64_t i = 0; i < work->columns; i += run)
            kiln_convert(step->dtype, work->out + row * work->out_pitch + i * step->element_bytes,
                         step->argument_types[0], in->data + row * in->pitch,
                         kiln_min(run, work->columns - i));
}

static void evaluate(kiln_arena *arena, const kiln_nest_instruction *step,
                     const kiln_cpu_block *work) {
    for (int64_t row = 0; row < work->rows; row++) {
        kiln_tensor in[KILN_MOST_OPERANDS],
            out = {step->dtype, 1, {work->columns}, work->out + row * work->out_pitch};
        for (int i = 0; i < step->argument_count; i++)
            in[i] = (kiln_tensor){step->argument_types[i],
                                  1,
                                  {work->in[i]->step ? work->columns : 1},
                                  (char *)work->in[i]->data + row * work->in[i]->pitch};
        kiln_node_evaluate_in(arena, step->node, NULL, in, &out);
        kiln_arena_rewind(arena);
    }
}

static void validate(const block *b, const kiln_nest_instruction *step,
                     const kiln_cpu_block *work) {
    const kiln_block_operand *x = work->in[0], *bound = work->in[1];
    for (int64_t row = 0; row < work->rows; row++) {
        const int64_t *from = (const int64_t *)(x->data + row * x->pitch);
        int64_t *to = (int64_t *)(work->out + row * work->out_pitch);
        kiln_cpu_validate(step->node->attrs.validate.rule, from, x->step,
                          (const int64_t *)(bound->data + row * bound->pitch), bound->step,
                          work->columns, b->nest->places[step->from].record);
        for (int64_t i = 0; i < work->columns; i++) to[i] = from[i * x->step];
    }
}

static void count_up(const block *b, const kiln_nest_instruction *step, char *to,
                     int64_t to_pitch) {
    const kiln_nest_place *place = &b->nest->places[step->from];
    int64_t first = place->first + offset_in(b, place);
    for (int64_t row = 0; row < b->rows; row++, to += to_pitch, first += place->stride[1])
        for (int64_t i = 0; i < b->columns; i++) ((int64_t *)to)[i] = first + i * place->stride[0];
}

static void compute(const block *b, const kiln_nest_instruction *step, char *out, int64_t pitch) {
    kiln_cpu_block work;
    work.rows = b->rows;
    work.columns = b->columns;
    work.out = out;
    work.out_pitch = pitch;
    work.constants = &step->constants;
    bool is_one_run = pitch == b->columns * step->element_bytes;
    for (int i = 0; i < step->argument_count; i++) {
        work.in[i] = &b->registers[step->arguments[i]];
        is_one_run &= work.in[i]->pitch == work.in[i]->step * b->columns * step->argument_bytes[i];
    }
    if (is_one_run) {
        work.columns *= work.rows;
        work.rows = 1;
    }
    switch (step->kind) {
    case KILN_NEST_VECTOR: step->function(&work); break;
    case KILN_NEST_IOTA: count_up(b, step, out, pitch); break;
    case KILN_NEST_GATHER: gather(b, step, out, pitch); break;
    case KILN_NEST_VALIDATE: validate(b, step, &work); break;
    case KILN_NEST_CONVERT: convert(step, &work); break;
    default: evaluate(b->nest->arena, step, &work); break;
    }
}

static void store(const block *b, const kiln_nest_instruction *step, const char *from,
                  int64_t from_pitch, int64_t from_step) {
    const kiln_nest_place *to = &b->nest->places[step->to];
    b->nest->copy->block(&(kiln_block_copy){address(b, to), from, to->stride[1], to->stride[0],
                                            from_pitch, from_step, b->rows, b->columns,
                                            step->element_bytes});
}

static void execute(const block *b, const kiln_nest_instruction *step) {
    const kiln_nest_place *places = b->nest->places;
    kiln_block_operand *result = &b->registers[step->result];
    char *own = b->memory + step->result * b->nest->register_bytes;
    int64_t size = step->element_bytes, pitch = b->columns * size;
    bool stored = step->to < 0;
    switch (step->kind) {
    case KILN_NEST_COPY:
        store(b, step, address(b, &places[step->from]), places[step->from].stride[1],
              places[step->from].stride[0]);
        return;
    case KILN_NEST_LOAD: *result = load(b, step, own); break;
    case KILN_NEST_NUMBER: *result = (kiln_block_operand){step->number, 0, 0}; break;
    case KILN_NEST_SOURCE: *result = b->source; break;
    case KILN_NEST_STORE: *result = b->registers[step->arguments[0]]; break;
    default:
        if (!stored && places[step->to].stride[0] == size) {
            own = address(b, &places[step->to]);
            pitch = places[step->to].stride[1];
            stored = true;
        }
        compute(b, step, own, pitch);
        *result = (kiln_block_operand){own, pitch, 1};
    }
    if (!stored) store(b, step, result->data, result->pitch, result->step * size);
}

static void locate_row(const kiln_nest *nest, int64_t row, int64_t *at) {
    for (int axis = 1; axis < nest->rank - 1; axis++) {
        at[axis] = row % nest->size[axis];
        row /= nest->size[axis];
    }
    at[nest->rank - 1] = row;
}

void kiln_nest_bind_chain(const kiln_nest *nest, kiln_bound_chain *chain) {
    chain->links = nest->links;
    chain->count = nest->link_count;
    for (int i = 0; i < chain->count; i++) {
        if (nest->links[i].place < 0) continue;
        const kiln_nest_place *place = &nest->places[nest->links[i].place];
        chain->memory[i] = (kiln_link_rows){place->data, place->stride[1]};
    }
}

static void run_chain(const kiln_nest *nest, const kiln_nest_area *area) {
    int64_t at[KILN_MAX_RANK];
    for (int64_t row = 0, rows; row < area->rows; row += rows) {
        locate_row(nest, area->row + row, at);
        rows = kiln_min(area->rows - row, nest->size[1] - at[1]);
        kiln_bound_chain chain;
        kiln_nest_bind_chain(nest, &chain);
        for (int axis = 2; axis < nest->rank; axis++)
            for (int i = 0; i < chain.count; i++)
                if (chain.links[i].place >= 0)
                    chain.memory[i].data +=
                        at[axis] * nest->places[chain.links[i].place].stride[axis];
        if (chain.links->place == KILN_LINK_SOURCE)
            kiln_chain_set_source(&chain, (const float *)area->source + row * area->source_pitch,
                                  area->source_pitch, at[1], area->column);
        nest->run_chain(&chain, at[1], rows, area->column, area->columns);
    }
}

void kiln_nest_run(const kiln_nest *nest, kiln_nest_area area, void *scratch) {
    if (area.columns <= 0) return;
    if (nest->is_chained) {
        run_chain(nest, &area);
        return;
    }
    block b;
    b.nest = nest;
    b.memory = scratch;
    b.registers = (void *)(b.memory + nest->register_count * nest->register_bytes);
    int64_t width = kiln_min(area.columns, nest->block_columns);
    int64_t height = KILN_NEST_BLOCK / (uint32_t)kiln_max(width, nest->least_pitch);
    for (int64_t row = 0; row < area.rows; row += b.rows) {
        locate_row(nest, area.row + row, b.at);
        b.rows = kiln_min(kiln_min(height, area.rows - row), nest->size[1] - b.at[1]);
        for (int64_t column = 0; column < area.columns; column += width) {
            b.at[0] = area.column + column;
            b.columns = kiln_min(width, area.columns - column);
            if (area.source)
                b.source = (kiln_block_operand){(const char *)area.source +
                                                    (row * area.source_pitch + column) * 4,
                                                area.source_pitch * 4, 1};
            for (int i = 0; i < nest->instruction_count; i++) execute(&b, &nest->instructions[i]);
        }
    }
}
