#include "generate/pages.h"

#include "base/map.h"

static size_t token_bytes(const kiln_page_pool *pool) {
    return (size_t)pool->tokens_each * sizeof(int32_t);
}

static int32_t *tokens_of(const kiln_page_pool *pool, int32_t page) {
    return pool->tokens + (size_t)page * (size_t)pool->tokens_each;
}

static int32_t *bucket_of(const kiln_page_pool *pool, kiln_prefix parent, const int32_t *tokens) {
    return pool->buckets + kiln_hash(tokens, token_bytes(pool), parent) % (uint64_t)pool->count;
}

static void free_after(kiln_page_pool *pool, int32_t page, int32_t older) {
    kiln_page *pages = pool->pages;
    pages[page].older = older;
    pages[page].newer = pages[older].newer;
    pages[pages[older].newer].older = page;
    pages[older].newer = page;
    pool->free_count++;
}

void kiln_page_pool_start(kiln_page_pool *pool, kiln_arena *arena, int32_t count,
                          int32_t tokens_each) {
    *pool = (kiln_page_pool){count, tokens_each};
    pool->pages = KILN_NEW(arena, kiln_page, (size_t)count + 1);
    pool->tokens = kiln_alloc(arena, (size_t)count, token_bytes(pool));
    pool->buckets = KILN_NEW(arena, int32_t, (size_t)count);
    pool->pages[count].older = pool->pages[count].newer = count;
    for (int32_t page = count; page-- > 0;) {
        pool->buckets[page] = -1;
        free_after(pool, page, count);
    }
}

static void withdraw(kiln_page_pool *pool, int32_t page) {
    kiln_page *entry = &pool->pages[page];
    if (!entry->prefix) return;
    int32_t *link = bucket_of(pool, entry->parent, tokens_of(pool, page));
    while (*link != page) link = &pool->pages[*link].next;
    *link = entry->next;
    entry->prefix = 0;
}

void kiln_withdraw_pages(kiln_page_pool *pool) {
    for (int32_t page = 0; page < pool->count; page++) withdraw(pool, page);
}

void kiln_hold_page(kiln_page_pool *pool, int32_t page) {
    kiln_page *entry = &pool->pages[page];
    if (entry->holders++) return;
    pool->pages[entry->older].newer = entry->newer;
    pool->pages[entry->newer].older = entry->older;
    pool->free_count--;
}

int32_t kiln_take_page(kiln_page_pool *pool) {
    KILN_ASSERT(pool->free_count > 0);
    int32_t page = pool->pages[pool->count].newer;
    withdraw(pool, page);
    kiln_hold_page(pool, page);
    return page;
}

void kiln_drop_page(kiln_page_pool *pool, int32_t page) {
    kiln_page *entry = &pool->pages[page];
    if (--entry->holders) return;
    free_after(pool, page, entry->prefix ? pool->pages[pool->count].older : pool->count);
}

int32_t kiln_find_page(const kiln_page_pool *pool, kiln_prefix parent, const int32_t *tokens) {
    int32_t page = *bucket_of(pool, parent, tokens);
    while (page >= 0 && (pool->pages[page].parent != parent ||
                         memcmp(tokens_of(pool, page), tokens, token_bytes(pool)) != 0))
        page = pool->pages[page].next;
    return page;
}

kiln_prefix kiln_publish_page(kiln_page_pool *pool, int32_t page, kiln_prefix parent,
                              const int32_t *tokens) {
    int32_t like = kiln_find_page(pool, parent, tokens);
    if (like >= 0) return pool->pages[like].prefix;
    kiln_page *entry = &pool->pages[page];
    int32_t *bucket = bucket_of(pool, parent, tokens);
    memcpy(tokens_of(pool, page), tokens, token_bytes(pool));
    entry->parent = parent;
    entry->next = *bucket;
    *bucket = page;
    return entry->prefix = ++pool->last_prefix;
}
