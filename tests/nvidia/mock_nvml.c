/* A stand-in for libnvidia-ml.so.1. It answers from the file `nvml-state` in its own folder, and follows
 * edits to it. mock.py builds the library and writes that file. Its lines are:
 *
 *   driver VERSION START
 *   gpu ADDRESS UUID MINOR NUMA STATE MIG FABRIC STATUS CLUSTER CLIQUE ACTION ECC PENDING ENERGY
 *   link ADDRESS PEER                 (a PEER of - is a link that is down)
 *   mig ADDRESS UUID GI CI PROFILE G C MEGABYTES
 *   event ADDRESS TYPE XID GI CI      (only ever appended)
 *
 * START and STATE are ok, hang, crash or an error number. An ACTION or ENERGY of -1 is not supported.
 * While it is initialised it holds a shared lock on itself, as the real one holds the driver open.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <libgen.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/inotify.h>
#include <time.h>
#include <unistd.h>

enum { OK = 0, INVALID = 2, UNSUPPORTED = 3, NOT_FOUND = 6, NO_DRIVER = 9, TIMEOUT = 10, LOST = 15 };
enum { MAX_GPUS = 64, MAX_LINKS = 36, MAX_MIGS = 7, MAX_EVENTS = 1024, GI_PROFILES = 10 };
typedef unsigned long long u64;

/* A handle is a GPU's index plus one, shifted left by a byte, plus a slice's index plus one. */
typedef uintptr_t Handle;
typedef struct { char uuid[96]; unsigned gi, ci, profile, g, c; u64 megabytes; } Mig;
typedef struct {
    char address[32], uuid[96], state[16], cluster[33], links[MAX_LINKS][32];
    int minor, numa, mig, fabric, status, clique, action, ecc, pending, link_count, mig_count;
    long long energy;
    Mig migs[MAX_MIGS];
} Gpu;
typedef struct { Handle device; u64 type, xid; unsigned gi, ci; } Event;
typedef struct {
    char version[32], start[16];
    int gpu_count, event_count;
    Gpu gpus[MAX_GPUS];
    Event events[MAX_EVENTS];
} State;
typedef struct { u64 types[MAX_GPUS]; int seen; } EventSet;
typedef struct { char legacy[16]; unsigned domain, bus, device, id, subsystem; char bus_id[32]; } PciInfo;
typedef struct { unsigned char cluster[16]; int status; unsigned clique; unsigned char state; } Fabric;
typedef struct { unsigned id, scope; long long time, latency; int type, result; u64 value; } Field;

static State *_Atomic state; /* An old one is never freed, as another thread may still read it. */
static char folder[4096];
static int lock_file, users;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;

static int index_of(const State *s, const char *address) {
    for (int i = 0; i < s->gpu_count; i++)
        if (!strcasecmp(s->gpus[i].address, address)) return i;
    return -1;
}

static void parse(State *s, const char *line) {
    char kind[16], address[32];
    int used;
    if (sscanf(line, "%15s %31s%n", kind, address, &used) != 2) return;
    const char *rest = line + used;
    int index = index_of(s, address);
    if (!strcmp(kind, "driver")) {
        strcpy(s->version, address);
        sscanf(rest, "%15s", s->start);
    } else if (!strcmp(kind, "gpu") && s->gpu_count < MAX_GPUS) {
        Gpu *g = &s->gpus[s->gpu_count++];
        strcpy(g->address, address);
        sscanf(rest, "%95s %d %d %15s %d %d %d %32s %d %d %d %d %lld", g->uuid, &g->minor, &g->numa, g->state,
               &g->mig, &g->fabric, &g->status, g->cluster, &g->clique, &g->action, &g->ecc, &g->pending,
               &g->energy);
    } else if (!strcmp(kind, "event") && s->event_count < MAX_EVENTS) {
        Event *e = &s->events[s->event_count++];
        e->device = (Handle)(index + 1) << 8;
        sscanf(rest, "%llu %llu %u %u", &e->type, &e->xid, &e->gi, &e->ci);
    } else if (index >= 0) {
        Gpu *g = &s->gpus[index];
        if (!strcmp(kind, "link") && g->link_count < MAX_LINKS) sscanf(rest, "%31s", g->links[g->link_count++]);
        if (!strcmp(kind, "mig") && g->mig_count < MAX_MIGS) {
            Mig *m = &g->migs[g->mig_count++];
            sscanf(rest, "%95s %u %u %u %u %u %llu", m->uuid, &m->gi, &m->ci, &m->profile, &m->g, &m->c,
                   &m->megabytes);
        }
    }
}

static void load(void) {
    char path[4200], line[512];
    State *s = calloc(1, sizeof *s);
    snprintf(path, sizeof path, "%s/nvml-state", folder);
    FILE *file = fopen(path, "r");
    while (file && fgets(line, sizeof line, file)) parse(s, line);
    if (file) fclose(file);
    pthread_mutex_lock(&mutex);
    state = s;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&mutex);
}

static void *follow(void *descriptor) {
    char events[4096];
    for (;;)
        if (read((int)(intptr_t)descriptor, events, sizeof events) > 0) load();
    return NULL;
}

static void begin(void) {
    Dl_info self;
    pthread_t thread;
    dladdr((void *)begin, &self);
    lock_file = open(self.dli_fname, O_RDONLY | O_CLOEXEC);
    snprintf(folder, sizeof folder, "%s", dirname(strdup(self.dli_fname)));
    int watch = inotify_init1(IN_CLOEXEC);
    if (inotify_add_watch(watch, folder, IN_MOVED_TO | IN_CLOSE_WRITE) < 0) abort();
    load();
    pthread_create(&thread, NULL, follow, (void *)(intptr_t)watch);
}

/* Act out a START or a STATE. Index -1 is the library's start. */
static int behave(int index) {
    for (;;) {
        const char *word = index < 0 ? state->start : state->gpus[index].state;
        if (word[0] == 'o') return OK;
        if (word[0] == 'c') raise(SIGKILL); /* As sudden as a segfault, and it leaves no core file. */
        if (word[0] != 'h') return word[0] ? atoi(word) : NO_DRIVER;
        usleep(50000);
    }
}

static int find(Handle handle, const Gpu **gpu, const Mig **mig) {
    int index = (int)(handle >> 8) - 1, slice = (int)(handle & 0xFF) - 1;
    if (index < 0 || index >= state->gpu_count) return INVALID;
    int result = behave(index);
    *gpu = &state->gpus[index];
    *mig = slice < 0 ? NULL : &(*gpu)->migs[slice];
    return result ? result : slice >= (*gpu)->mig_count ? NOT_FOUND : OK;
}

/* Defines a call on a handle. Its body sees `gpu`, and `mig` if the handle is a slice's. */
#define QUERY(name, body, ...)                                                                               \
    int name(Handle handle, __VA_ARGS__) {                                                                   \
        const Gpu *gpu;                                                                                      \
        const Mig *mig;                                                                                      \
        int result = find(handle, &gpu, &mig);                                                               \
        if (result) return result;                                                                           \
        body;                                                                                                \
        return OK;                                                                                           \
    }
#define UNLESS(condition, error) if (!(condition)) return error

static void describe(const char *address, PciInfo *info) {
    memset(info, 0, sizeof *info);
    sscanf(address, "%x:%x:%x", &info->domain, &info->bus, &info->device);
    snprintf(info->legacy, sizeof info->legacy, "%04X:%02X:%02X.0", info->domain, info->bus, info->device);
    snprintf(info->bus_id, sizeof info->bus_id, "%08X:%02X:%02X.0", info->domain, info->bus, info->device);
    info->id = 0x233010DE;
}

int nvmlInitWithFlags(unsigned flags) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, begin);
    int result = behave(-1);
    if (!result && !__sync_fetch_and_add(&users, 1)) flock(lock_file, LOCK_SH);
    return result;
}
int nvmlInit(void) { return nvmlInitWithFlags(0); }
int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlShutdown(void) {
    if (!__sync_sub_and_fetch(&users, 1)) flock(lock_file, LOCK_UN);
    return OK;
}
const char *nvmlErrorString(int error) { return error == LOST ? "GPU is lost" : "mock error"; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return snprintf(text, size, "%s", state->version), OK; }
int nvmlSystemGetCudaDriverVersion(int *version) { return *version = 12080, OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = state->gpu_count, OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *handle) {
    UNLESS(index < (unsigned)state->gpu_count, INVALID);
    *handle = (Handle)(index + 1) << 8;
    return behave(index);
}
int nvmlDeviceGetHandleByPciBusId_v2(const char *address, Handle *handle) {
    int index = index_of(state, address);
    return index < 0 ? NOT_FOUND : nvmlDeviceGetHandleByIndex_v2(index, handle);
}
int nvmlDeviceGetHandleByUUID(const char *uuid, Handle *handle) {
    const State *s = state;
    for (int i = 0; i < s->gpu_count; i++)
        for (int m = -1; m < s->gpus[i].mig_count; m++)
            if (!strcmp(uuid, m < 0 ? s->gpus[i].uuid : s->gpus[i].migs[m].uuid))
                return *handle = (Handle)(i + 1) << 8 | (m + 1), behave(i);
    return NOT_FOUND;
}

/* What a card is. Every one is an H100 with 80 GB. */
QUERY(nvmlDeviceGetUUID, snprintf(text, size, "%s", mig ? mig->uuid : gpu->uuid), char *text, unsigned size)
QUERY(nvmlDeviceGetName, snprintf(text, size, "NVIDIA H100 80GB HBM3"), char *text, unsigned size)
QUERY(nvmlDeviceGetIndex, *index = (handle >> 8) - 1, unsigned *index)
QUERY(nvmlDeviceGetMinorNumber, *minor = gpu->minor, unsigned *minor)
QUERY(nvmlDeviceGetBrand, *brand = 14, int *brand)
QUERY(nvmlDeviceGetArchitecture, *architecture = 9, int *architecture)
QUERY(nvmlDeviceGetCudaComputeCapability, *major = 9; *minor = 0, int *major, int *minor)
QUERY(nvmlDeviceGetMemoryInfo, bytes[0] = bytes[1] = (mig ? mig->megabytes : 81559) << 20; bytes[2] = 0, u64 *bytes)
QUERY(nvmlDeviceGetPciInfo_v3, describe(gpu->address, info), PciInfo *info)

/* How it is connected. */
QUERY(nvmlDeviceGetTopologyCommonAncestor, *level = gpu->numa == state->gpus[(other >> 8) - 1].numa ? 40 : 50,
      Handle other, int *level)
QUERY(nvmlDeviceGetNvLinkState, UNLESS(link < gpu->link_count, UNSUPPORTED); *up = gpu->links[link][0] != '-',
      int link, int *up)
QUERY(nvmlDeviceGetNvLinkRemotePciInfo_v2,
      UNLESS(link < gpu->link_count && gpu->links[link][0] != '-', UNSUPPORTED); describe(gpu->links[link], info),
      int link, PciInfo *info)
QUERY(nvmlDeviceGetGpuFabricInfo,
      for (int i = 0; i < 16; i++) sscanf(gpu->cluster + 2 * i, "%2hhx", &fabric->cluster[i]);
      fabric->status = gpu->status; fabric->clique = gpu->clique; fabric->state = gpu->fabric, Fabric *fabric)

/* MIG. A slice's handle also stands for its GPU instance and its compute instance. */
static int slice_by_id(Handle handle, const Gpu *gpu, unsigned gi, int ci, Handle *found) {
    for (int m = 0; m < gpu->mig_count; m++)
        if (gpu->migs[m].gi == gi && (ci < 0 || gpu->migs[m].ci == (unsigned)ci))
            return *found = (handle & ~0xFF) | (m + 1), OK;
    return NOT_FOUND;
}
typedef struct { Handle device; unsigned id, profile, start, size; } GiInfo;
typedef struct { Handle device, gi; unsigned id, profile, start, size; } CiInfo;
typedef struct { unsigned id, p2p, slices, counts[7]; u64 megabytes; } GiProfile;
typedef struct { unsigned engines[6], g, c; u64 megabytes; } Attributes;
static const unsigned PROFILE_SLICES[GI_PROFILES] = {1, 2, 3, 4, 7, 0, 0, 1, 0, 0};

QUERY(nvmlDeviceGetMigMode, *current = *pending = gpu->mig, int *current, int *pending)
QUERY(nvmlDeviceGetMaxMigDeviceCount, *count = MAX_MIGS, unsigned *count)
QUERY(nvmlDeviceGetMigDeviceHandleByIndex, UNLESS(index < gpu->mig_count, NOT_FOUND); *slice = handle | (index + 1),
      int index, Handle *slice)
QUERY(nvmlDeviceIsMigDeviceHandle, *is = mig != NULL, unsigned *is)
QUERY(nvmlDeviceGetDeviceHandleFromMigDeviceHandle, *parent = handle & ~0xFF, Handle *parent)
QUERY(nvmlDeviceGetGpuInstanceId, UNLESS(mig, UNSUPPORTED); *id = mig->gi, unsigned *id)
QUERY(nvmlDeviceGetComputeInstanceId, UNLESS(mig, UNSUPPORTED); *id = mig->ci, unsigned *id)
QUERY(nvmlDeviceGetAttributes_v2,
      UNLESS(mig, UNSUPPORTED); *out = ((Attributes){.g = mig->g, .c = mig->c, .megabytes = mig->megabytes}),
      Attributes *out)
QUERY(nvmlDeviceGetGpuInstanceById, return slice_by_id(handle, gpu, id, -1, gi), unsigned id, Handle *gi)
QUERY(nvmlGpuInstanceGetComputeInstanceById, return slice_by_id(handle, gpu, mig->gi, id, ci), int id, Handle *ci)
QUERY(nvmlGpuInstanceGetInfo, *info = ((GiInfo){handle & ~0xFF, mig->gi, 100 + mig->profile}), GiInfo *info)
QUERY(nvmlComputeInstanceGetInfo_v2, *info = ((CiInfo){handle & ~0xFF, handle, mig->ci, mig->c}), CiInfo *info)
QUERY(nvmlDeviceGetGpuInstanceProfileInfo,
      UNLESS(profile < GI_PROFILES && PROFILE_SLICES[profile], UNSUPPORTED);
      unsigned g = PROFILE_SLICES[profile];
      *info = ((GiProfile){.id = 100 + profile, .slices = g, .megabytes = 9984 * (g == 3 ? 4 : g == 7 ? 8 : g)}),
      unsigned profile, GiProfile *info)
QUERY(nvmlGpuInstanceGetComputeInstanceProfileInfo,
      UNLESS(profile < 5, UNSUPPORTED); info[0] = info[1] = PROFILE_SLICES[profile],
      unsigned profile, unsigned engines, unsigned *info)

/* Health. */
QUERY(nvmlDeviceGetFieldValues,
      for (Field *f = fields; f < fields + count; f++) {
          f->result = f->id == 230 && gpu->action >= 0 ? OK : UNSUPPORTED;
          f->type = 1;
          f->value = gpu->action;
      },
      int count, Field *fields)
QUERY(nvmlDeviceGetTotalEccErrors, *count = gpu->ecc, int type, int counter, u64 *count)
QUERY(nvmlDeviceGetRemappedRows, *corrected = *uncorrected = *failed = 0; *pending = gpu->pending,
      unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed)
QUERY(nvmlDeviceGetTotalEnergyConsumption, UNLESS(gpu->energy >= 0, UNSUPPORTED); *energy = gpu->energy, u64 *energy)
QUERY(nvmlDeviceGetSupportedEventTypes, *types = 0xB, u64 *types)
QUERY(nvmlDeviceRegisterEvents, set->types[(handle >> 8) - 1] |= types, u64 types, EventSet *set)

int nvmlEventSetCreate(EventSet **set) {
    *set = calloc(1, sizeof **set);
    (*set)->seen = state->event_count;
    return OK;
}
int nvmlEventSetFree(EventSet *set) { return free(set), OK; }

static int next_event(EventSet *set, Event *event) {
    while (set->seen < state->event_count) {
        *event = state->events[set->seen++];
        if (event->device && set->types[(event->device >> 8) - 1] & event->type) return OK;
    }
    for (int i = 0; i < state->gpu_count; i++)
        if (set->types[i] && atoi(state->gpus[i].state) == LOST) return LOST;
    return TIMEOUT;
}

int nvmlEventSetWait_v2(EventSet *set, Event *event, unsigned milliseconds) {
    struct timespec end;
    clock_gettime(CLOCK_REALTIME, &end);
    long long nanoseconds = end.tv_nsec + milliseconds * 1000000LL;
    end.tv_sec += nanoseconds / 1000000000;
    end.tv_nsec = nanoseconds % 1000000000;
    int result;
    pthread_mutex_lock(&mutex);
    while ((result = next_event(set, event)) == TIMEOUT && !pthread_cond_timedwait(&changed, &mutex, &end)) {}
    pthread_mutex_unlock(&mutex);
    return result;
}
