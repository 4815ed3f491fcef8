/* For LD_PRELOAD: in the process whose RANK is ZEROED_RANK, each TCP read of ZEROED_BYTES or more yields zeros. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

static int is_zeroed(int descriptor, size_t wanted) {
    const char *rank = getenv("RANK"), *victim = getenv("ZEROED_RANK"), *bytes = getenv("ZEROED_BYTES");
    if (!rank || !victim || !bytes || strcmp(rank, victim) || wanted < strtoul(bytes, NULL, 10))
        return 0;
    int domain = AF_UNIX;
    socklen_t size = sizeof domain;
    getsockopt(descriptor, SOL_SOCKET, SO_DOMAIN, &domain, &size);
    return domain == AF_INET || domain == AF_INET6;
}

ssize_t recv(int descriptor, void *buffer, size_t wanted, int flags) {
    ssize_t count = recvfrom(descriptor, buffer, wanted, flags, NULL, NULL);
    if (count > 0 && is_zeroed(descriptor, wanted))
        memset(buffer, 0, count);
    return count;
}
