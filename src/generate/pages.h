/* Who holds each page of the cache, and which prefix it keeps. */
#pragma once

#include "base/arena.h"

/* Stands for all the tokens up to the end of a page, and is never reused. 0 is the empty prefix. */
typedef uint64_t kiln_prefix;

typedef struct {
    int32_t holders;
    int32_t older, newer; /* among the pages that nobody holds */
    int32_t next;         /* in its bucket */
    kiln_prefix prefix;   /* 0 unless it is published */
    kiln_prefix parent;
} kiln_page;

typedef struct {
    int32_t count, tokens_each, free_count;
    kiln_page *pages; /* and one more, which heads the ring of free ones */
    int32_t *tokens, *buckets;
    kiln_prefix last_prefix;
} kiln_page_pool;

void kiln_page_pool_start(kiln_page_pool *pool, kiln_arena *arena, int32_t count,
                          int32_t tokens_each);

/* One must be free. It takes an empty one, or else the one that was least recently used. */
int32_t kiln_take_page(kiln_page_pool *pool);
void kiln_hold_page(kiln_page_pool *pool, int32_t page);
void kiln_drop_page(kiln_page_pool *pool, int32_t page);

/* The page that keeps these tokens after that prefix, or -1. */
int32_t kiln_find_page(const kiln_page_pool *pool, kiln_prefix parent, const int32_t *tokens);

/* Offers a full page to later requests, unless its like is there. Gives the prefix that it ends. */
kiln_prefix kiln_publish_page(kiln_page_pool *pool, int32_t page, kiln_prefix parent,
                              const int32_t *tokens);

/* Forgets every prefix. */
void kiln_withdraw_pages(kiln_page_pool *pool);
