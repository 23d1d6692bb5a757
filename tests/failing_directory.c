// Preloaded, it makes look-ups of users and groups go wrong as an LDAP client's do. The file that
// $DIRECTORY_FAULT names says how and for whom: "error 61001", "missing 61001", "hang 61001" or "groups 0".
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <grp.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int has_fault(const char *kind, unsigned id) {
    char wanted[64], found[64] = "";
    FILE *file = fopen(getenv("DIRECTORY_FAULT"), "r");
    if (!file) return 0;
    int is_read = fgets(found, sizeof found, file) != NULL;
    fclose(file);
    snprintf(wanted, sizeof wanted, "%s %u", kind, id);
    return is_read && strcmp(found, wanted) == 0;
}

int getpwuid_r(uid_t uid, struct passwd *entry, char *buffer, size_t size, struct passwd **result) {
    *result = NULL;
    while (has_fault("hang", uid)) usleep(20000);
    if (has_fault("error", uid)) return errno = EIO;
    if (has_fault("missing", uid)) return 0;
    return REAL(getpwuid_r)(uid, entry, buffer, size, result);
}

// As glibc's does in an outage, it succeeds with only the user's first group.
int getgrouplist(const char *user, gid_t first, gid_t *groups, int *count) {
    if (!has_fault("groups", 0)) return REAL(getgrouplist)(user, first, groups, count);
    groups[0] = first;
    errno = ETIMEDOUT;
    return *count = 1;
}
