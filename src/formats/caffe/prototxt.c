#include "formats/caffe/prototxt.h"

#include "base/ascii.h"
#include "base/text.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_DEPTH = 32 };

typedef struct {
    kiln_arena *arena;
    const char *at, *end;
    int line;
} scanner;

static scanner start(kiln_arena *arena, kiln_bytes text) {
    const char *at = text.data;
    return (scanner){arena, at, at + text.size, 1};
}

static bool is_one_of(char c, const char *set) { return c && strchr(set, c); }

/* What web pages and editors put for blanks and quotes. The last blank is the byte-order mark. */
static const char *const wide_blanks[] = {"\u00a0", "\u2002", "\u2003", "\u2009", "\u200b",
                                          "\u202f", "\u3000", "\ufeff", NULL};
static const char *const double_quotes[] = {"\"", "\u201c", "\u201d", "\u201e", "\u2033", NULL};
static const char *const single_quotes[] = {"'", "\u2018", "\u2019", "\u2032", NULL};

static bool accept_any(scanner *s, const char *const *characters) {
    for (; *characters; characters++) {
        size_t length = strlen(*characters);
        if ((size_t)(s->end - s->at) < length || memcmp(s->at, *characters, length) != 0) continue;
        s->at += length;
        return true;
    }
    return false;
}

static void skip_blanks(scanner *s) {
    for (bool comment = false; s->at < s->end;) {
        if (*s->at & 0x80 && accept_any(s, wide_blanks)) continue;
        if (is_one_of(*s->at, "\n\r"))
            comment = false;
        else if (*s->at == '#')
            comment = true;
        else if (!comment && !is_one_of(*s->at, " \t\f\v"))
            return;
        s->line += *s->at++ == '\n';
    }
}

static bool accept(scanner *s, char c) {
    skip_blanks(s);
    if (s->at == s->end || *s->at != c) return false;
    s->at++;
    return true;
}

static _Noreturn void expected(const scanner *s, const char *what) {
    if (s->at == s->end || *s->at == '\n')
        kiln_raise(KILN_ERROR_MODEL, "line %d: expected %s, but the %s ends", s->line, what,
                   s->at == s->end ? "file" : "line");
    unsigned char first = (unsigned char)*s->at;
    int length = 1;
    while (length < 4 && s->at + length < s->end && (s->at[length] & 0xC0) == 0x80) length++;
    bool is_whole = first < 0xF8 && length == (first >= 0xF0   ? 4
                                               : first >= 0xE0 ? 3
                                               : first >= 0xC2 ? 2
                                                               : 0);
    if (first >= ' ' && first < 0x7F)
        kiln_raise(KILN_ERROR_MODEL, "line %d: expected %s, not \"%c\"", s->line, what, first);
    if (!is_whole)
        kiln_raise(KILN_ERROR_MODEL,
                   "line %d: expected %s, not the byte 0x%02X; is the file UTF-8?", s->line, what,
                   first);
    unsigned code = first & (0x7FU >> length);
    for (int i = 1; i < length; i++) code = code << 6 | (s->at[i] & 0x3FU);
    kiln_raise(KILN_ERROR_MODEL, "line %d: expected %s, not \"%.*s\" (U+%04X)", s->line, what,
               length, s->at, code);
}

static size_t word_length(const scanner *s) {
    const char *at = s->at;
    while (at < s->end && ((*at >= '0' && *at <= '9') || ((*at | 32) >= 'a' && (*at | 32) <= 'z') ||
                           is_one_of(*at, "_.+-")))
        at++;
    return at - s->at;
}

static const char *read_word(scanner *s, const char *what) {
    skip_blanks(s);
    size_t length = word_length(s);
    if (!length) expected(s, what);
    s->at += length;
    return kiln_string(s->arena, s->at - length, length);
}

/* Writers escape each byte past ASCII as three octal digits. */
static char read_escape(scanner *s) {
    int code = 0, digits = 0;
    for (; digits < 3 && s->at < s->end && *s->at >= '0' && *s->at <= '7'; digits++)
        code = code * 8 + (*s->at++ - '0');
    if (digits) return (char)code;
    if (s->at == s->end) expected(s, "a closing quote");
    char c = *s->at++;
    if (c == 'n') return '\n';
    return (char)(c == 't' ? '\t' : c);
}

/* Strings side by side are joined. A straight quote is closed only by its like. */
static const char *read_value(scanner *s) {
    kiln_text text = {.arena = s->arena};
    bool quoted = false;
    for (;; quoted = true) {
        skip_blanks(s);
        const char *opener = s->at;
        const char *const *kind = accept_any(s, double_quotes)   ? double_quotes
                                  : accept_any(s, single_quotes) ? single_quotes
                                                                 : NULL;
        if (!kind) break;
        const char *const straight[] = {kind[0], NULL};
        const char *const *closers = *opener == *kind[0] ? straight : kind;
        while (!accept_any(s, closers)) {
            if (s->at == s->end || *s->at == '\n')
                expected(s, kiln_format(s->arena, "a closing quote (%s)", kind[0]));
            char c = *s->at++;
            if (c == '\\') c = read_escape(s);
            kiln_append_bytes(&text, &c, 1);
        }
    }
    return quoted ? kiln_text_string(&text) : read_word(s, "a value");
}

static void read_field(scanner *s, kiln_text_field *message, int depth);

static kiln_text_field read_item(scanner *s, const char *name, int depth) {
    kiln_text_field field = {name, .line = s->line};
    if (!accept(s, '{') && !accept(s, '<')) {
        field.value = read_value(s);
        return field;
    }
    if (depth == MAX_DEPTH)
        kiln_raise(KILN_ERROR_UNSUPPORTED, "line %d: messages may nest at most %d deep", s->line,
                   MAX_DEPTH);
    for (char closer = s->at[-1] == '{' ? '}' : '>'; !accept(s, closer);) {
        if (s->at == s->end)
            expected(s, kiln_format(s->arena, "\"%c\" to close \"%s\" of line %d", closer, name,
                                    field.line));
        read_field(s, &field, depth + 1);
    }
    return field;
}

static void read_field(scanner *s, kiln_text_field *message, int depth) {
    const char *name = read_word(s, "a field's name");
    accept(s, ':');
    if (accept(s, '[')) {
        for (bool first = true; !accept(s, ']'); first = false) {
            if (!first && !accept(s, ',')) expected(s, "\",\" or \"]\"");
            KILN_PUSH(s->arena, &message->fields, read_item(s, name, depth));
        }
    } else {
        KILN_PUSH(s->arena, &message->fields, read_item(s, name, depth));
    }
    if (!accept(s, ',')) accept(s, ';');
}

kiln_text_field kiln_read_prototxt(kiln_arena *arena, kiln_bytes text) {
    scanner s = start(arena, text);
    kiln_text_field root = {"", .line = 1};
    for (skip_blanks(&s); s.at < s.end; skip_blanks(&s)) read_field(&s, &root, 0);
    return root;
}

bool kiln_prototxt_begins_with(kiln_bytes text, const char *const *names) {
    scanner s = start(NULL, text);
    skip_blanks(&s);
    size_t length = word_length(&s);
    while (*names && (strlen(*names) != length || memcmp(*names, s.at, length) != 0)) names++;
    s.at += length;
    return *names && (accept(&s, ':') || accept(&s, '{') || accept(&s, '<'));
}

kiln_text_field *kiln_text_next(const kiln_text_field *message, const char *name,
                                kiln_text_field *after) {
    for (size_t i = after ? after - message->fields.items + 1 : 0;
         message && i < message->fields.count; i++) {
        kiln_text_field *field = &message->fields.items[i];
        if (strcmp(field->name, name) != 0) continue;
        field->consulted = true;
        return field;
    }
    return NULL;
}

static _Noreturn void wrong_kind(const kiln_text_field *field, const char *kind) {
    kiln_raise(KILN_ERROR_MODEL, "line %d: %s must be %s, not %s", field->line, field->name, kind,
               field->value ? field->value : "a message");
}

const char *kiln_text_word(const kiln_text_field *field) {
    if (!field->value) wrong_kind(field, "a name");
    return field->value;
}

int64_t kiln_text_int(const kiln_text_field *field) {
    char *end = NULL;
    errno = 0;
    int64_t number = field->value ? strtoll(field->value, &end, 0) : 0;
    if (end == field->value || *end || errno || number != (int32_t)number)
        wrong_kind(field, "a 32-bit integer");
    return number;
}

bool kiln_text_is_number(const kiln_text_field *field, double *number) {
    if (!field->value) return false;
    char *end;
    *number = kiln_parse_real(field->value, &end);
    return end != field->value && !end[is_one_of(*end, "fF")];
}

double kiln_text_real(const kiln_text_field *field) {
    double number;
    if (!kiln_text_is_number(field, &number)) wrong_kind(field, "a number");
    return number;
}

bool kiln_text_bool(const kiln_text_field *field) {
    static const char *const words[] = {"false", "true", "False", "True", "f", "t", "0", "1"};
    for (size_t i = 0; field->value && i < KILN_COUNT(words); i++)
        if (!strcmp(field->value, words[i])) return i % 2;
    wrong_kind(field, "true or false");
}
