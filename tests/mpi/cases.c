// Small programs for two ranks, each of which ends well on an MPI alone.
//
//     cases CASE...        `all` stands for those that need no job of their own
//
// Rank 0 prints "passed CASE" for each. Lines that start with "observed" tell what the standard leaves to the MPI.
#define _GNU_SOURCE
#include <dlfcn.h>

#include "check.h"

enum { LONG = 1 << 20 };
static int rank, other;
// Each case gets a fresh duplicate of the world.
static MPI_Comm comm;
static char long_message[LONG];

static void send_int(int value, int tag, MPI_Comm on) { MPI_Send(&value, 1, MPI_INT, other, tag, on); }

static int receive_int(int tag, MPI_Comm on) {
    int value;
    MPI_Recv(&value, 1, MPI_INT, other, tag, on, MPI_STATUS_IGNORE);
    return value;
}

static void exchange(MPI_Comm on) {
    int theirs;
    MPI_Sendrecv(&rank, 1, MPI_INT, other, 0, &theirs, 1, MPI_INT, other, 0, on, MPI_STATUS_IGNORE);
    REQUIRE(theirs == other);
}

static void matched_vector(void) {
    int in[] = {0, -1, 0};
    MPI_Datatype vector;
    MPI_Message message;
    if (rank == 0) return (void)MPI_Send((int[]){7, 8}, 2, MPI_INT, 1, 0, comm);
    MPI_Type_vector(2, 1, 2, MPI_INT, &vector);
    MPI_Type_commit(&vector);
    MPI_Mprobe(0, 0, comm, &message, MPI_STATUS_IGNORE);
    MPI_Mrecv(in, 1, vector, &message, MPI_STATUS_IGNORE);
    REQUIRE(in[0] == 7 && in[1] == -1 && in[2] == 8);
    MPI_Type_free(&vector);
}

static void persistent_subarray(void) {
    int matrix[16], row[4];
    MPI_Datatype third_row;
    MPI_Request request;
    if (rank == 1) {
        MPI_Recv(row, 4, MPI_INT, 0, 0, comm, MPI_STATUS_IGNORE);
        for (int i = 0; i < 4; i++) REQUIRE(row[i] == 8 + i);
        return;
    }
    for (int i = 0; i < 16; i++) matrix[i] = i;
    MPI_Type_create_subarray(2, (int[]){4, 4}, (int[]){1, 4}, (int[]){2, 0}, MPI_ORDER_C, MPI_INT, &third_row);
    MPI_Type_commit(&third_row);
    MPI_Send_init(matrix, 1, third_row, 1, 0, comm, &request);
    MPI_Start(&request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Request_free(&request);
    MPI_Type_free(&third_row);
}

// Size and extent agree, yet the bytes travel in another order than they lie.
static void permutation(void) {
    int in[3];
    MPI_Datatype rotated;
    MPI_Type_create_indexed_block(3, 1, (int[]){2, 0, 1}, MPI_INT, &rotated);
    MPI_Type_commit(&rotated);
    MPI_Sendrecv((int[]){0, 1, 2}, 1, rotated, other, 0, in, 3, MPI_INT, other, 0, comm, MPI_STATUS_IGNORE);
    REQUIRE(in[0] == 2 && in[1] == 0 && in[2] == 1);
    MPI_Sendrecv((int[]){0, 1, 2}, 3, MPI_INT, other, 0, in, 1, rotated, other, 0, comm, MPI_STATUS_IGNORE);
    REQUIRE(in[0] == 1 && in[1] == 2 && in[2] == 0);
    MPI_Type_free(&rotated);
}

static void matched_ssend(void) {
    int value = rank == 0 ? 5 : 0;
    MPI_Message message;
    if (rank == 0) return (void)MPI_Ssend(&value, 1, MPI_INT, 1, 0, comm);
    MPI_Mprobe(0, 0, comm, &message, MPI_STATUS_IGNORE);
    MPI_Mrecv(&value, 1, MPI_INT, &message, MPI_STATUS_IGNORE);
    REQUIRE(value == 5);
}

// Either the cancellation succeeds or the message arrives.
static void cancelled_send(void) {
    int value = 5, found;
    MPI_Request request;
    MPI_Status status;
    if (rank == 0) {
        MPI_Isend(&value, 1, MPI_INT, 1, 0, comm, &request);
        MPI_Cancel(&request);
        MPI_Wait(&request, &status);
        send_int(was_cancelled(&status), 1, comm);
    } else if (receive_int(1, comm)) {
        MPI_Iprobe(0, 0, comm, &found, &status);
        REQUIRE(!found);
    } else {
        REQUIRE(receive_int(0, comm) == 5);
    }
}

static void shared_memory(void) {
    MPI_Comm host;
    MPI_Win window;
    MPI_Aint size;
    int *mine, *first, neighbours, unit;
    MPI_Comm_split_type(comm, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_size(host, &neighbours);
    REQUIRE(neighbours == 2);
    exchange(host);
    MPI_Win_allocate_shared(sizeof *mine, sizeof *mine, MPI_INFO_NULL, host, &mine, &window);
    MPI_Win_shared_query(window, 0, &size, &unit, &first);
    *mine = rank + 1;
    MPI_Win_fence(0, window);
    REQUIRE(first && first[0] == 1 && first[1] == 2);
    MPI_Win_fence(0, window);
    MPI_Win_free(&window);
    MPI_Comm_free(&host);
}

static void high_tags(void) {
    int *limit, found;
    MPI_Comm_get_attr(WORLD, MPI_TAG_UB, &limit, &found);
    if (rank == 0) printf("observed a tag limit of %d\n", *limit);
    int tags[] = {*limit, *limit < 100000000 ? *limit - 1 : 100000000};
    for (int i = 0; i < LENGTH(tags); i++) {
        MPI_Status status;
        MPI_Sendrecv(NULL, 0, MPI_INT, other, tags[i], NULL, 0, MPI_INT, other, MPI_ANY_TAG, comm, &status);
        REQUIRE(status.MPI_TAG == tags[i]);
    }
}

// The standard does not promise it, but on one host a message that was sent before a barrier is there after it.
static void probe_after_barrier(void) {
    exchange(comm);
    for (int turn = 0; turn < 200; turn++) {
        int found;
        if (rank == 0) send_int(turn, 0, comm);
        MPI_Barrier(comm);
        if (rank == 0) continue;
        MPI_Iprobe(0, 0, comm, &found, MPI_STATUS_IGNORE);
        REQUIRE(found && receive_int(0, comm) == turn);
    }
}

static int sum_ranks(MPI_Comm dying, int key, void *value, void *calls) {
    int sum = rank + 1;
    (void)key, (void)value;
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, dying);
    REQUIRE(sum == 3);
    ++*(int *)calls;
    return MPI_SUCCESS;
}

// MPICH runs the callback only when the last request lets go. The next communicator then gets the same handle.
static void deferred_callback(void) {
    int key, calls = 0, in, value = rank;
    MPI_Comm first, reversed;
    MPI_Request requests[2];
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, sum_ranks, &key, &calls);
    MPI_Comm_dup(comm, &first);
    MPI_Comm_set_attr(first, key, NULL);
    MPI_Barrier(first);
    MPI_Recv_init(&in, 1, MPI_INT, other, 0, first, &requests[0]);
    MPI_Start(&requests[0]);
    MPI_Isend(&rank, 1, MPI_INT, other, 0, first, &requests[1]);
    MPI_Wait(&requests[1], MPI_STATUS_IGNORE);
    MPI_Comm_free(&first);
    MPI_Wait(&requests[0], MPI_STATUS_IGNORE);
    MPI_Request_free(&requests[0]);
    REQUIRE(in == other && calls == 1);

    MPI_Comm_split(comm, 0, -rank, &reversed);
    MPI_Bcast(&value, 1, MPI_INT, 0, reversed);
    REQUIRE(value == 1);
    MPI_Comm_free(&reversed);
    MPI_Comm_free_keyval(&key);
}

// Each rank waits in a call that Hawser carries, while its peer needs it to take part in one that Hawser does not.
static void progress(void) {
    MPI_Comm bridge;
    MPI_Request request;
    MPI_Intercomm_create(MPI_COMM_SELF, 0, comm, other, 0, &bridge);
    for (int way = 0; way < 3; way++) {
        int found = 0;
        if (rank == 0) {
            MPI_Ssend(long_message, LONG, MPI_BYTE, 0, 0, bridge);
            if (way == 0) MPI_Barrier(comm);
            else send_int(way, 0, comm);
            continue;
        }
        MPI_Irecv(long_message, LONG, MPI_BYTE, 0, 0, bridge, &request);
        while (way == 2 && !found) MPI_Iprobe(0, 0, comm, &found, MPI_STATUS_IGNORE);
        if (way == 0) MPI_Barrier(comm);
        else REQUIRE(receive_int(0, comm) == way);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    // Now the other way round.
    if (rank == 1) MPI_Irecv(long_message, LONG, MPI_BYTE, 0, 0, comm, &request);
    else MPI_Ssend(long_message, LONG, MPI_BYTE, 1, 0, comm);
    MPI_Barrier(bridge);
    if (rank == 1) MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Comm_free(&bridge);
}

// Rank 1 comes late, so that its MPI could advance each duplicate before the next one begins.
static void overlapping_duplicates(void) {
    enum { COPIES = 10 };
    int sums[COPIES];
    MPI_Comm copies[COPIES];
    MPI_Request requests[2 * COPIES];
    for (int i = 0; i < COPIES; i++) {
        if (rank == 1) usleep(2000);
        MPI_Comm_idup(comm, &copies[i], &requests[2 * i]);
        MPI_Iallreduce(&rank, &sums[i], 1, MPI_INT, MPI_SUM, comm, &requests[2 * i + 1]);
    }
    MPI_Waitall(2 * COPIES, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < COPIES; i++) {
        REQUIRE(sums[i] == 1);
        exchange(copies[i]);
        MPI_Comm_free(&copies[i]);
    }
}

// A program or a language's runtime may find MPI's functions by name.
static void looked_up(void) {
    Dl_info library;
    REQUIRE(dladdr(dlsym(RTLD_DEFAULT, "MPI_Get_processor_name"), &library));
    __typeof__(MPI_Send) *send = dlsym(dlopen(library.dli_fname, RTLD_NOW), "MPI_Send");
    if (rank == 0) send(&other, 1, MPI_INT, 1, 0, comm);
    else REQUIRE(receive_int(0, comm) == 1);
}

static void observe(const char *call, int code) {
    if (rank == 0) printf("observed class %d for %s\n", class_of(code), call);
}

static void errors(void) {
    int value = 0, pair[2] = {1, 2};
    MPI_Datatype uncommitted;
    MPI_Request request;
    MPI_Status status;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    MPI_Type_vector(1, 1, 2, MPI_INT, &uncommitted);
    observe("a rank past the last", MPI_Send(&value, 1, MPI_INT, 2, 0, comm));
    observe("a send to any rank", MPI_Isend(&value, 1, MPI_INT, MPI_ANY_SOURCE, 0, comm, &request));
    observe("a negative tag", MPI_Send(&value, 1, MPI_INT, other, -7, comm));
    observe("a send with any tag", MPI_Ssend(&value, 1, MPI_INT, other, MPI_ANY_TAG, comm));
    observe("a negative count", MPI_Recv(&value, -1, MPI_INT, other, 0, comm, &status));
    observe("a null datatype", MPI_Irecv(&value, 1, MPI_DATATYPE_NULL, other, 0, comm, &request));
    observe("an uncommitted datatype", MPI_Send(&value, 1, uncommitted, other, 0, comm));
    observe("a null buffer", MPI_Send(NULL, 1, MPI_INT, other, 0, comm));
    observe("a probe of no rank", MPI_Iprobe(5, 0, comm, &value, &status));
    MPI_Type_free(&uncommitted);

    for (int i = 0; i < 3 && rank == 1; i++) MPI_Send(pair, 2, MPI_INT, 0, 0, comm);
    if (rank == 0) {
        REQUIRE(class_of(MPI_Recv(&value, 1, MPI_INT, 1, 0, comm, &status)) == MPI_ERR_TRUNCATE);
        MPI_Irecv(&value, 1, MPI_INT, 1, 0, comm, &request);
        REQUIRE(class_of(MPI_Wait(&request, &status)) == MPI_ERR_TRUNCATE);
        MPI_Irecv(&value, 1, MPI_INT, 1, 0, comm, &request);
        REQUIRE(class_of(MPI_Waitall(1, &request, &status)) == MPI_ERR_IN_STATUS);
        REQUIRE(class_of(status.MPI_ERROR) == MPI_ERR_TRUNCATE);
    }
    exchange(comm);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

// Whether a standard send of `size` bytes completes while both ranks are inside MPI but neither receives.
static bool completes_unreceived(int size, int to) {
    MPI_Request request;
    int done = 0;
    MPI_Isend(long_message, size, MPI_BYTE, to, 0, comm, &request);
    for (int turn = 0; turn < 20; turn++) {
        if (!done) MPI_Test(&request, &done, MPI_STATUS_IGNORE);
        MPI_Barrier(comm);
    }
    char *in = malloc(size);
    MPI_Recv(in, size, MPI_BYTE, to, 0, comm, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    free(in);
    return done;
}

// Prints the longest such sends, to the peer and to oneself.
static void unreceived(void) {
    int to_peer = -1, to_self = -1;
    for (int size = 64; size <= LONG; size *= 2) {
        if (completes_unreceived(size, other)) to_peer = size;
        if (completes_unreceived(size, rank)) to_self = size;
    }
    if (rank == 0) printf("TO_PEER=%d\nTO_SELF=%d\n", to_peer, to_self);
}

static void send_then_receive(const char *variable, int to) {
    static char in[LONG];
    REQUIRE(getenv(variable));
    for (int size = atoi(getenv(variable)); size > 0; size /= 2) {
        MPI_Send(memset(long_message, rank + 1, size), size, MPI_BYTE, to, 0, comm);
        MPI_Recv(in, size, MPI_BYTE, to, 0, comm, MPI_STATUS_IGNORE);
        REQUIRE(in[0] == to + 1 && in[size - 1] == to + 1);
    }
}

// It takes its sizes from the variables that `unreceived` prints, and hangs if a send waits for its receive.
static void send_first(void) {
    send_then_receive("TO_PEER", other);
    send_then_receive("TO_SELF", rank);
}

// The receiver wants the last message first.
static void backlog(void) {
    enum { MESSAGES = 20000 };
    for (int tag = 0; tag < MESSAGES && rank == 0; tag++) send_int(~tag, tag, comm);
    for (int i = 0; i < MESSAGES && rank == 1; i++) {
        int tag = (i + MESSAGES - 1) % MESSAGES;
        REQUIRE(receive_int(tag, comm) == ~tag);
    }
}

static MPI_Comm leftover;

static void finalize_at_exit(void) {
    exchange(leftover);
    MPI_Comm_free(&leftover);
    MPI_Finalize();
}

static void freed_at_exit(void) {
    MPI_Comm_dup(comm, &leftover);
    MPI_Barrier(leftover);
    MPI_Barrier(comm);
    MPI_Comm_free(&comm);
    atexit(finalize_at_exit);
    if (rank == 0) puts("passed freed_at_exit");
    exit(0);
}

static int exchange_on_world(MPI_Comm self, int key, void *value, void *extra) {
    (void)self, (void)key, (void)value, (void)extra;
    exchange(WORLD);
    if (rank == 0) puts("passed finalize_callback");
    return MPI_SUCCESS;
}

static void finalize_callback(void) {
    int key;
    exchange(WORLD);
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, exchange_on_world, &key, NULL);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
    exit(MPI_Finalize());
}

// Rank 0 finalizes while its long message is still to be received. LATE_BY says how late, in seconds.
static void late_receiver(void) {
    MPI_Request request;
    if (rank == 0) {
        MPI_Isend(memset(long_message, 9, LONG), LONG, MPI_BYTE, 1, 0, WORLD, &request);
        MPI_Request_free(&request);
        return;
    }
    sleep(getenv("LATE_BY") ? atoi(getenv("LATE_BY")) : 1);
    MPI_Recv(long_message, LONG, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
    REQUIRE(long_message[0] == 9 && long_message[LONG - 1] == 9);
}

// Each rank finalizes with sends that nobody receives, and a receive that nobody answers.
static void never_received(void) {
    static int unanswered;
    MPI_Request requests[2];
    send_int(1, 0, WORLD);
    MPI_Isend(long_message, LONG, MPI_BYTE, other, 0, WORLD, &requests[0]);
    MPI_Irecv(&unanswered, 1, MPI_INT, other, 1, WORLD, &requests[1]);
}

// This one needs Hawser, and a launcher that lets the job go on. Rank 0 prints the errors of its calls.
static void dead_peer(void) {
    char text[MPI_MAX_ERROR_STRING];
    int length;
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    exchange(comm);
    if (rank == 1) _exit(0);
    MPI_Error_string(MPI_Recv(&length, 1, MPI_INT, 1, 0, comm, MPI_STATUS_IGNORE), text, &length);
    printf("the receive said: %s\n", text);
    MPI_Error_string(MPI_Ssend(long_message, LONG, MPI_BYTE, 1, 0, comm), text, &length);
    printf("the send said: %s\n", text);
    _exit(0);
}

// On one host, a barrier delivers to the receives that were posted.
static void received_by_barrier(void) {
    static int freed_receive;
    int value, cancelled;
    MPI_Request kept, freed;
    MPI_Status status;
    exchange(comm);
    MPI_Irecv(&value, 1, MPI_INT, other, 1, comm, &kept);
    MPI_Irecv(&freed_receive, 1, MPI_INT, other, 2, comm, &freed);
    MPI_Request_free(&freed);
    MPI_Barrier(comm);
    send_int(7, 1, comm);
    send_int(8, 2, comm);
    MPI_Barrier(comm);
    REQUIRE(*(volatile int *)&freed_receive == 8);
    MPI_Cancel(&kept);
    MPI_Wait(&kept, &status);
    MPI_Test_cancelled(&status, &cancelled);
    REQUIRE(!cancelled && value == 7);
}

static void disconnected(void) {
    static char message[40 << 20];
    MPI_Comm brief;
    MPI_Request request;
    MPI_Comm_dup(comm, &brief);
    if (rank == 0) {
        memset(message, 1, sizeof message);
        MPI_Isend(message, sizeof message, MPI_BYTE, 1, 0, brief, &request);
        MPI_Request_free(&request);
        MPI_Comm_disconnect(&brief);
        message[sizeof message - 1] = 2;
    } else {
        MPI_Recv(message, sizeof message, MPI_BYTE, 0, 0, brief, MPI_STATUS_IGNORE);
        MPI_Comm_disconnect(&brief);
        REQUIRE(message[sizeof message - 1] == 1);
    }
}

// Open MPI's Waitall returns at a failure. Here the other request completes only after that.
static void failed_waitall(void) {
    exchange(comm);
#ifdef OPEN_MPI
    int values[2] = {0};
    MPI_Request requests[2];
    MPI_Status statuses[2];
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    if (rank == 0) {
        receive_int(3, comm);
        MPI_Send(values, 2, MPI_INT, 1, 1, comm);
        send_int(receive_int(3, comm), 2, comm);
    } else {
        MPI_Irecv(&values[0], 1, MPI_INT, 0, 2, comm, &requests[0]);
        MPI_Irecv(&values[1], 1, MPI_INT, 0, 1, comm, &requests[1]);
        send_int(0, 3, comm);
        REQUIRE(MPI_Waitall(2, requests, statuses) == MPI_ERR_IN_STATUS);
        REQUIRE(statuses[0].MPI_ERROR == MPI_ERR_PENDING && statuses[1].MPI_ERROR == MPI_ERR_TRUNCATE);
        send_int(9, 3, comm);
        MPI_Wait(&requests[0], MPI_STATUS_IGNORE);
        REQUIRE(values[0] == 9);
    }
#endif
}

// A collective write, while a long message is on its way.
static void file_access(void) {
    int values[2];
    MPI_File file;
    MPI_Request request = MPI_REQUEST_NULL, write;
    if (rank == 0) MPI_Irecv(long_message, LONG, MPI_BYTE, 1, 1, comm, &request);
    if (rank == 1) MPI_Ssend(long_message, LONG, MPI_BYTE, 0, 1, comm);
    int mode = MPI_MODE_CREATE | MPI_MODE_RDWR | MPI_MODE_DELETE_ON_CLOSE;
    REQUIRE(MPI_File_open(comm, "/dev/shm/cases", mode, MPI_INFO_NULL, &file) == MPI_SUCCESS);
    MPI_File_iwrite_at_all(file, rank * sizeof rank, &rank, 1, MPI_INT, &write);
    MPI_Request both[] = {request, write};
    MPI_Waitall(2, both, MPI_STATUSES_IGNORE);
    MPI_File_sync(file);
    MPI_Barrier(comm);
    MPI_File_sync(file);
    MPI_File_read_at_all(file, 0, values, 2, MPI_INT, MPI_STATUS_IGNORE);
    REQUIRE(values[0] == 0 && values[1] == 1);
    MPI_File_close(&file);
}

// The calls of MPI 4 and 4.1, where the MPI has them.
static void newer_calls(void) {
    exchange(comm);
#if MPI_VERSION >= 4
    int parts[2] = {rank + 5, rank + 6}, value = 0;
    MPI_Request requests[2];
    if (rank == 0) MPI_Psend_init(parts, 2, 1, MPI_INT, 1, 1, comm, MPI_INFO_NULL, &requests[0]);
    if (rank == 1) MPI_Precv_init(parts, 2, 1, MPI_INT, 0, 1, comm, MPI_INFO_NULL, &requests[0]);
    MPI_Recv_init(&value, 1, MPI_INT, other, 1, comm, &requests[1]);
    MPI_Startall(2, requests);
    if (rank == 0) MPI_Pready_range(0, 1, requests[0]);
    send_int(3, 1, comm);
#if MPI_VERSION >= 5
    for (int done = 0; !done;) MPI_Request_get_status_all(2, requests, &done, MPI_STATUSES_IGNORE);
    REQUIRE(value == 3 && parts[1] == 6);
#endif
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    REQUIRE(value == 3 && parts[0] == 5 && parts[1] == 6);
    MPI_Request_free(&requests[0]);
    MPI_Request_free(&requests[1]);
#endif
#if MPI_VERSION >= 5
    // Detaching the process's buffer does not wait for a message in the communicator's.
    static char room[2 * LONG], small_room[4096];
    void *detached;
    if (rank == 0) {
        MPI_Comm_attach_buffer(comm, room, sizeof room);
        MPI_Buffer_attach(small_room, sizeof small_room);
        MPI_Bsend(long_message, LONG, MPI_BYTE, 1, 2, comm);
        MPI_Buffer_detach(&detached, &value);
        send_int(0, 3, comm);
        MPI_Comm_flush_buffer(comm);
        MPI_Comm_detach_buffer(comm, &detached, &value);
        REQUIRE(detached == room);
    } else {
        receive_int(3, comm);
        MPI_Recv(long_message, LONG, MPI_BYTE, 0, 2, comm, MPI_STATUS_IGNORE);
    }
#endif
}

static void plain(void) {
    int sum = rank + 1;
    exchange(WORLD);
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, WORLD);
    REQUIRE(sum == 3);
    MPI_Bcast(long_message, LONG, MPI_BYTE, 0, comm);
    MPI_Sendrecv_replace(long_message, LONG, MPI_BYTE, other, 0, other, 0, comm, MPI_STATUS_IGNORE);
}

// It needs three ranks. A receive from any source takes what a probe has just found, though another message has come
// since. The pauses only make that case likely.
static void probed_comes_first(void) {
    for (int round = 0; round < 100; round++) {
        int first = 1 + round % 2, second = 3 - first, value;
        if (rank != 0) {
            MPI_Recv(&value, 1, MPI_INT, 0, 0, comm, MPI_STATUS_IGNORE);
            MPI_Send(&rank, 1, MPI_INT, 0, 0, comm);
            continue;
        }
        MPI_Status status;
        MPI_Send(&round, 1, MPI_INT, first, 0, comm);
        usleep(200);
        MPI_Probe(MPI_ANY_SOURCE, 0, comm, &status);
        REQUIRE(status.MPI_SOURCE == first && count_of(&status, MPI_INT) == 1);
        MPI_Send(&round, 1, MPI_INT, second, 0, comm);
        usleep(200);
        MPI_Recv(&value, 1, MPI_INT, MPI_ANY_SOURCE, 0, comm, MPI_STATUS_IGNORE);
        REQUIRE(value == first);
        MPI_Recv(&value, 1, MPI_INT, MPI_ANY_SOURCE, 0, comm, MPI_STATUS_IGNORE);
    }
}

// It needs three ranks. Rank 1 dies before it has exchanged a word, so that it has no connection on tcp. Rank 2 lives,
// and sends nothing. It is blocked, unless POLLS is set.
static void dead_stranger(void) {
    char text[MPI_MAX_ERROR_STRING];
    int length;
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    if (rank == 1) _exit(0);
    if (rank == 2 && getenv("POLLS")) {
        MPI_Request request;
        MPI_Irecv(NULL, 0, MPI_INT, 0, 0, comm, &request);
        for (int is_over = 0; !is_over && MPI_Test(&request, &is_over, MPI_STATUS_IGNORE) == MPI_SUCCESS;) usleep(1000);
        _exit(0);
    }
    int code = MPI_Recv(NULL, 0, MPI_INT, rank == 0 ? MPI_ANY_SOURCE : 0, 0, comm, MPI_STATUS_IGNORE);
    MPI_Error_string(code, text, &length);
    if (rank == 0) puts(text);
    _exit(0);
}

// It needs three ranks. Rank 1 finalizes with no connection, and rank 2 sends only after rank 0 has looked for deaths.
static void finalized_stranger(void) {
    if (rank == 0) MPI_Recv(NULL, 0, MPI_INT, MPI_ANY_SOURCE, 0, comm, MPI_STATUS_IGNORE);
    if (rank == 2) sleep(5), MPI_Send(NULL, 0, MPI_INT, 0, 0, comm);
}

#define CASE(name, in_all) {#name, name, in_all}
static const struct {
    const char *name;
    void (*run)(void);
    bool in_all;
} CASES[] = {
    CASE(plain, true),
    CASE(matched_vector, true),
    CASE(persistent_subarray, true),
    CASE(permutation, true),
    CASE(matched_ssend, true),
    CASE(cancelled_send, true),
    CASE(shared_memory, true),
    CASE(high_tags, true),
    CASE(deferred_callback, true),
    CASE(progress, true),
    CASE(overlapping_duplicates, true),
    CASE(looked_up, true),
    CASE(errors, true),
    CASE(unreceived, false),
    CASE(send_first, false),
    CASE(backlog, true),
    CASE(probe_after_barrier, false),
    CASE(received_by_barrier, false),
    CASE(disconnected, false),
    CASE(failed_waitall, false),
    CASE(file_access, false),
    CASE(newer_calls, false),
    CASE(freed_at_exit, false),
    CASE(finalize_callback, false),
    CASE(late_receiver, false),
    CASE(never_received, false),
    CASE(dead_peer, false),
    CASE(dead_stranger, false),
    CASE(finalized_stranger, false),
    CASE(probed_comes_first, false),
};

int main(int argc, char **argv) {
    int ranks;
    setlinebuf(stdout);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    REQUIRE(ranks >= 2 && argc > 1);
    other = 1 - rank;
    for (int argument = 1; argument < argc; argument++) {
        bool known = false, wants_all = strcmp(argv[argument], "all") == 0;
        for (int i = 0; i < LENGTH(CASES); i++) {
            if (wants_all ? !CASES[i].in_all : strcmp(argv[argument], CASES[i].name) != 0) continue;
            known = true;
            MPI_Comm_dup(WORLD, &comm);
            CASES[i].run();
            MPI_Comm_free(&comm);
            if (rank == 0) printf("passed %s\n", CASES[i].name);
        }
        REQUIRE(known);
    }
    return MPI_Finalize();
}
