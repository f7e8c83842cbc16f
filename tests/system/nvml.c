// A stand-in for NVML's library: eight cards, of which NVLink joins the even ones, and the odd ones.
// Files in $NVML_STATE, each with a number, say how things are: use-N, memory-N, ecc-N, lost-N, xid-N (which is taken),
// and for the driver: unloaded, hung and reversed.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { CARDS = 8, NOT_SUPPORTED = 3, NOT_FOUND = 6, DRIVER_NOT_LOADED = 9, TIMEOUT = 10, GPU_IS_LOST = 15, XID_EVENT = 8 };

typedef intptr_t Card;  // From 1.
typedef struct { unsigned version; uint64_t total, reserved, free, used; } Memory;
typedef struct { Card card; uint64_t kind, data; unsigned gpu_instance, compute_instance; } Event;

static const char *path(const char *name, Card card) {
  static __thread char text[512];
  snprintf(text, sizeof text, card ? "%s/%s-%d" : "%s/%s", getenv("NVML_STATE"), name, (int)card - 1);
  return text;
}

static uint64_t state(const char *name, Card card) {
  uint64_t number = 0;
  FILE *file = fopen(path(name, card), "r");
  if (file && fscanf(file, "%lu", &number) != 1) number = 0;
  if (file) fclose(file);
  return number;
}

static int reach(Card card) {
  while (state("hung", 0)) usleep(10000);
  return state("unloaded", 0) ? DRIVER_NOT_LOADED : card && state("lost", card) ? GPU_IS_LOST : 0;
}

static unsigned index_of(Card card) { return state("reversed", 0) ? CARDS - card : card - 1; }

int nvmlInit_v2(void) { return reach(0); }
int nvmlInitWithFlags(unsigned flags) { return reach(0); }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = CARDS; return reach(0); }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Card *card) { return reach(*card = index_of(index + 1) + 1); }
int nvmlDeviceGetHandleByUUID(const char *uuid, Card *card) { return reach(*card = atoi(uuid + 4) + 1); }
int nvmlDeviceGetIndex(Card card, unsigned *index) { *index = index_of(card); return reach(card); }
int nvmlDeviceGetUUID(Card card, char *uuid, unsigned size) { snprintf(uuid, size, "GPU-%d", (int)card - 1); return reach(card); }
int nvmlDeviceGetName(Card card, char *name, unsigned size) { snprintf(name, size, "NVIDIA A100-SXM4-80GB"); return reach(card); }
int nvmlDeviceGetMigMode(Card card, unsigned *now, unsigned *next) { return NOT_SUPPORTED; }
int nvmlDeviceGetP2PStatus(Card one, Card other, int kind, int *status) { *status = (one + other) % 2 ? 5 : 0; return 0; }
int nvmlDeviceGetUtilizationRates(Card card, unsigned rates[2]) { rates[0] = rates[1] = state("use", card); return reach(card); }
int nvmlDeviceGetTotalEccErrors(Card card, int kind, int counter, uint64_t *count) { *count = state("ecc", card); return reach(card); }
int nvmlDeviceGetSupportedEventTypes(Card card, uint64_t *kinds) { *kinds = XID_EVENT; return reach(card); }
int nvmlDeviceRegisterEvents(Card card, uint64_t kinds, void *set) { return reach(card); }
int nvmlEventSetCreate(intptr_t *set) { *set = 1; return 0; }
int nvmlEventSetFree(void *set) { return 0; }

int nvmlDeviceGetMemoryInfo_v2(Card card, Memory *memory) {
  *memory = (Memory){memory->version, 80ul << 30, 0, 0, state("memory", card)};
  return reach(card);
}

int nvmlEventSetWait_v2(void *set, Event *event, unsigned timeout_ms) {
  for (Card card = 1; card <= CARDS; card++) {
    *event = (Event){card, XID_EVENT, state("xid", card)};
    if (event->data) return unlink(path("xid", card));
  }
  return TIMEOUT;
}
