// Parses and runs straight-line PTX with predicates.
#include "ptx.h"

#include <algorithm>

namespace {

using std::string;
using Names = std::vector<string>;
using Program = std::vector<Instruction>;

constexpr size_t MOST_LOCALS = 16;

Names split(const string &text, const char *separators) {
    Names parts;
    for (size_t at = 0; (at = text.find_first_not_of(separators, at)) != string::npos;) {
        size_t end = std::min(text.find_first_of(separators, at), text.size());
        parts.push_back(text.substr(at, end - at));
        at = end;
    }
    return parts;
}

Register parse_register(const string &word, const Names &locals) {
    static const std::map<string, Register> special = {
        {"_", {Register::SINK}},
        {"%%cluster_ctarank", {Register::CLUSTER_RANK}},
        {"%%cluster_nctarank", {Register::CLUSTER_SIZE}},
        {"%%laneid", {Register::LANE}},
        {"%%globaltimer", {Register::NUMBER, 0}}};
    if (special.count(word)) return special.at(word);
    if (word[0] == '%' && isdigit(word[1])) return {Register::OPERAND, stoull(word.substr(1))};
    if (word.rfind("0f", 0) == 0) return {Register::NUMBER, stoull(word.substr(2), nullptr, 16)};
    if (isdigit(word[0]) || word[0] == '-') return {Register::NUMBER, stoull(word, nullptr, 0)};
    auto local = find(locals.begin(), locals.end(), word);
    if (local == locals.end()) fault("the double does not know the register %s", word.c_str());
    return {Register::LOCAL, (u64)(local - locals.begin())};
}

std::vector<Argument> parse_arguments(string text, const Names &locals) {
    int depth = 0;
    for (char &c : text) {
        depth += (c == '{' || c == '[') - (c == '}' || c == ']');
        if (c == ',' && !depth) c = ';';
    }
    std::vector<Argument> arguments;
    for (const string &part : split(text, ";")) {
        Argument argument;
        Names terms = split(part, "+");
        if (terms.size() > 1) argument.offset = stoll(terms[1], nullptr, 0);
        for (const string &word : split(terms[0], " \t\n,|{}[]"))
            argument.registers.push_back(parse_register(word, locals));
        if (!argument.registers.empty()) arguments.push_back(argument);
    }
    return arguments;
}

void identify(Instruction &instruction) {
    static const std::map<string, Type> types = {
        {"b8", Type::B8},         {"u8", Type::B8},         {"s8", Type::S8},
        {"b16", Type::B16},       {"u16", Type::B16},       {"s16", Type::S16},
        {"b32", Type::B32},       {"u32", Type::B32},       {"s32", Type::S32},
        {"b64", Type::B64},       {"u64", Type::B64},       {"s64", Type::S64},
        {"f16", Type::F16},       {"bf16", Type::BF16},     {"f16x2", Type::F16X2},
        {"bf16x2", Type::BF16X2}, {"e4m3", Type::E4M3},     {"e5m2", Type::E5M2},
        {"e4m3x2", Type::E4M3X2}, {"e5m2x2", Type::E5M2X2}, {"tf32", Type::TF32},
        {"f32", Type::F32},       {"f64", Type::F64}};
    instruction.words = split(instruction.name, ".");
    for (const string &word : instruction.words)
        if (types.count(word)) instruction.types.push_back(types.at(word));
    for (const auto *handlers : {&scalar_handlers, &copy_handlers, &matrix_handlers})
        for (const Handler &handler : *handlers)
            if (!instruction.run && instruction.name.rfind(handler.prefix, 0) == 0)
                instruction.run = handler.run;
    if (!instruction.run) fault("the double does not know %s", instruction.name.c_str());
}

Program parse(const string &text) {
    Program program;
    Names locals;
    for (const string &statement : split(text, ";")) {
        Names words = split(statement, " \t\n,{}");
        if (words.empty()) continue;
        if (words[0] == ".reg") {
            locals.insert(locals.end(), words.begin() + 2, words.end());
            if (locals.size() > MOST_LOCALS) fault("too many local registers");
            continue;
        }
        Instruction instruction;
        if (words[0][0] == '@') {
            instruction.negated = words[0][1] == '!';
            instruction.predicate =
                parse_register(words[0].substr(1 + instruction.negated), locals).value;
        }
        instruction.name = words[instruction.predicate >= 0];
        size_t rest = statement.find(instruction.name) + instruction.name.size();
        instruction.arguments = parse_arguments(statement.substr(rest), locals);
        identify(instruction);
        program.push_back(instruction);
    }
    return program;
}

} // namespace

bool Instruction::has(std::string_view word) const {
    return find(words.begin(), words.end(), word) != words.end();
}

std::string_view Instruction::word(std::string_view start) const {
    for (const string &word : words)
        if (word.rfind(start, 0) == 0 && isdigit(word[start.size()])) return word;
    return "";
}

size_t Step::count(size_t argument) const {
    const auto &arguments = instruction.arguments;
    return argument < arguments.size() ? arguments[argument].registers.size() : 0;
}

u64 Step::get(size_t argument, size_t item) const {
    if (item >= count(argument)) fault("%s lacks an operand", instruction.name.c_str());
    Register source = instruction.arguments[argument].registers[item];
    switch (source.kind) {
    case Register::OPERAND: {
        const HostOperand &operand = operands[source.value];
        u64 bits = operand.bits;
        if (operand.place) memcpy(&bits, operand.place, operand.size);
        return bits;
    }
    case Register::LOCAL: return locals[source.value];
    case Register::CLUSTER_RANK: return self->block->rank;
    case Register::CLUSTER_SIZE: return cluster_size();
    case Register::LANE: return self->lane();
    default: return source.value;
    }
}

u64 Step::address(size_t argument) const {
    return get(argument) + instruction.arguments[argument].offset;
}

void Step::set(size_t argument, size_t item, u64 bits) const {
    Register target = instruction.arguments[argument].registers[item];
    if (target.kind == Register::LOCAL) locals[target.value] = bits;
    if (target.kind == Register::OPERAND)
        memcpy(place(argument, item), &bits, operands[target.value].size);
}

void *Step::place(size_t argument, size_t item) const {
    void *variable = operands[instruction.arguments[argument].registers[item].value].place;
    if (!variable) fault("%s writes to an input", instruction.name.c_str());
    return variable;
}

void run_ptx(void **parsed, const char *text, HostOperand *operands) {
    static std::map<string, Program> programs;
    if (!*parsed) {
        if (!programs.count(text)) programs[text] = parse(text);
        *parsed = &programs[text];
    }
    u64 locals[MOST_LOCALS];
    for (const Instruction &instruction : *static_cast<Program *>(*parsed))
        if (instruction.predicate < 0 ||
            (locals[instruction.predicate] != 0) != instruction.negated)
            instruction.run({instruction, operands, locals});
}
