/* Preloaded: once a file named `now` exists, every library sees the wall clock JUMP_S out. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <semaphore.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now) {
    int result = syscall(SYS_clock_gettime, clock, now);
    if (clock == CLOCK_REALTIME && access("now", F_OK) == 0) now->tv_sec += JUMP_S;
    return result;
}

/* The kernel's clock would have jumped too. Some builds of Python time their waits by it. */
int sem_timedwait(sem_t *semaphore, const struct timespec *until) {
    int (*real)(sem_t *, const struct timespec *) = dlsym(RTLD_NEXT, "sem_timedwait");
    struct timespec now, deadline = *until;
    syscall(SYS_clock_gettime, CLOCK_REALTIME, &now);
    if (labs(deadline.tv_sec - now.tv_sec) > labs(JUMP_S) / 2) deadline.tv_sec -= JUMP_S;
    return real(semaphore, &deadline);
}

int gettimeofday(struct timeval *now, void *zone) {
    struct timespec exact;
    clock_gettime(CLOCK_REALTIME, &exact);
    *now = (struct timeval){exact.tv_sec, exact.tv_nsec / 1000};
    return 0;
}

time_t time(time_t *now) {
    struct timespec exact;
    clock_gettime(CLOCK_REALTIME, &exact);
    return now ? *now = exact.tv_sec : exact.tv_sec;
}
