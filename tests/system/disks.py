"""A disk that is slow, hangs or fails, for one process."""

from harness import compile_library

# Each sync first reads the file $SICK_DISK, if it exists: a delay in ms, or "hang", or "fail". One that fails adds the
# inode's number to $SICK_DISK.failed.
SOURCE = r"""
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>
static char orders[4096], failures[4200];
__attribute__((constructor)) static void start(void) {
    strcpy(orders, getenv("SICK_DISK"));
    sprintf(failures, "%s.failed", orders);
}
static int sync_as_ordered(long call, int fd) {
    for (FILE *file; (file = fopen(orders, "r")); usleep(20000)) {
        char order[16] = "";
        int found = fscanf(file, "%15s", order);
        fclose(file);
        if (!strcmp(order, "fail")) {
            struct stat about;
            fstat(fd, &about);
            file = fopen(failures, "a");
            fprintf(file, "%lu\n", about.st_ino);
            fclose(file);
            errno = EIO;
            return -1;
        }
        if (found == 1 && strcmp(order, "hang")) {
            usleep(atoi(order) * 1000);
            break;
        }
    }
    return syscall(call, fd);
}
int fsync(int fd) { return sync_as_ordered(SYS_fsync, fd); }
int fdatasync(int fd) { return sync_as_ordered(SYS_fdatasync, fd); }
"""


class SickDisk:
    """It is the disk of whatever is started with `env`, and is well until told otherwise."""

    def __init__(self, home, name="disk"):
        library, self._orders = home.directory / "sick_disk.so", home.directory / f"{name}.orders"
        if not library.exists():
            compile_library(library, SOURCE)
        self.env = {"LD_PRELOAD": str(library), "SICK_DISK": str(self._orders)}

    def delay(self, ms):
        self._orders.write_text(str(ms))

    def hang(self):
        self._orders.write_text("hang")

    def fail(self):
        self._orders.write_text("fail")

    def mend(self):
        self._orders.unlink()

    def failed_inodes(self):
        failures = self._orders.with_suffix(".orders.failed")
        return set(map(int, failures.read_text().split())) if failures.exists() else set()
