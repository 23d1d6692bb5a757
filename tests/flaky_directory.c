// An NSS module that stands in for LDAP. Files in FOLDER steer it: while `hang` is there it does not answer, while
// `outage` is there it fails, and `gid` has a group that it adds. It does all that for the user ana only.
#include <errno.h>
#include <nss.h>
#include <stdio.h>
#include <string.h>
#include <sys/types.h>
#include <unistd.h>

enum nss_status _nss_flaky_initgroups_dyn(const char *user, gid_t primary, long *count, long *capacity,
                                          gid_t **groups, long limit, int *error) {
    if (strcmp(user, "ana") != 0) return NSS_STATUS_NOTFOUND;
    while (access(FOLDER "/hang", F_OK) == 0) usleep(20000);
    if (access(FOLDER "/outage", F_OK) == 0) {
        *error = EIO;
        return NSS_STATUS_UNAVAIL;
    }
    FILE *file = fopen(FOLDER "/gid", "r");
    if (!file) return NSS_STATUS_NOTFOUND;
    gid_t gid;
    if (fscanf(file, "%u", &gid) == 1 && *count < *capacity) (*groups)[(*count)++] = gid;
    fclose(file);
    return NSS_STATUS_SUCCESS;
}
