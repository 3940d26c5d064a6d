#include "runtime/cpu.h"

#include <dlfcn.h>
#include <sched.h>
#include <signal.h>

#include <memory>
#include <thread>
#include <utility>
#include <vector>

namespace tx::runtime {

DetachedThread::DetachedThread(std::function<void()> work) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const auto restore = [](sigset_t* mask) { pthread_sigmask(SIG_SETMASK, mask, nullptr); };
  const std::unique_ptr<sigset_t, decltype(restore)> restored(&before, restore);
  std::thread thread(std::move(work));
  handle_ = thread.native_handle();
  thread.detach();
}

#if defined(__linux__)
int usable_cores() {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
}

void DetachedThread::keep_off_this_core() {
  const int core = sched_getcpu();
  cpu_set_t allowed;
  if (core < 0 || std::exchange(avoided_, core) == core || sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  CPU_CLR(core, &allowed);
  if (CPU_COUNT(&allowed) > 0) pthread_setaffinity_np(handle_, sizeof allowed, &allowed);
}
#else
int usable_cores() { return static_cast<int>(std::thread::hardware_concurrency()); }
void DetachedThread::keep_off_this_core() {}
#endif

void unbind_from_openmp_place([[maybe_unused]] void* library) {
#if defined(__linux__)
  const auto count_places = reinterpret_cast<int (*)()>(dlsym(library, "omp_get_num_places"));
  const auto count_cores = reinterpret_cast<int (*)(int)>(dlsym(library, "omp_get_place_num_procs"));
  const auto list_cores = reinterpret_cast<void (*)(int, int*)>(dlsym(library, "omp_get_place_proc_ids"));
  if (!count_places || !count_cores || !list_cores) return;
  cpu_set_t allowed;
  CPU_ZERO(&allowed);
  for (int place = 0; place < count_places(); ++place) {
    std::vector<int> cores(count_cores(place));
    list_cores(place, cores.data());
    for (const int core : cores) CPU_SET(core, &allowed);
  }
  if (CPU_COUNT(&allowed) > 0) sched_setaffinity(0, sizeof allowed, &allowed);
#endif
}

}  // namespace tx::runtime
