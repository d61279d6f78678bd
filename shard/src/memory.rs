//! How much memory this process may use, by the machine's count and its cgroups'.

use std::path::Path;
use std::{fmt, fs};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    pub limit: u64,
    /// What can still be taken. Page cache counts, since the kernel gives it back.
    pub free: u64,
}

/// Where one version of cgroups keeps its memory figures.
struct Hierarchy {
    controller: &'static str,
    mount: &'static str,
    limit: &'static str,
    usage: &'static str,
    reclaimable: [&'static str; 2],
}

const HIERARCHIES: [Hierarchy; 2] = [
    Hierarchy {
        controller: "",
        mount: "sys/fs/cgroup",
        limit: "memory.max",
        usage: "memory.current",
        reclaimable: ["active_file", "inactive_file"],
    },
    Hierarchy {
        controller: "memory",
        mount: "sys/fs/cgroup/memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        reclaimable: ["total_active_file", "total_inactive_file"],
    },
];

impl Memory {
    /// `None` on systems that do not tell.
    pub fn of_host() -> Option<Self> {
        Self::under(Path::new("/"))
    }

    fn under(root: &Path) -> Option<Self> {
        let groups = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
        let limited = HIERARCHIES.iter().flat_map(|hierarchy| {
            // Any ancestor may hold the limit, and a container sees its own group at the top.
            let ancestors = hierarchy.group(&groups).into_iter().flat_map(Path::ancestors);
            ancestors.filter_map(|group| hierarchy.read(&root.join(hierarchy.mount).join(group)))
        });
        limited
            .chain(Self::of_machine(root))
            .reduce(|a, b| Self { limit: a.limit.min(b.limit), free: a.free.min(b.free) })
    }

    fn of_machine(root: &Path) -> Option<Self> {
        let table = fs::read_to_string(root.join("proc/meminfo")).ok()?;
        Some(Self { limit: entry(&table, "MemTotal:")? * 1024, free: entry(&table, "MemAvailable:")? * 1024 })
    }
}

impl Hierarchy {
    fn group<'a>(&self, groups: &'a str) -> Option<&'a Path> {
        groups.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            let ours = controllers.split(',').any(|name| name == self.controller);
            ours.then(|| Path::new(path.trim_start_matches('/')))
        })
    }

    fn read(&self, group: &Path) -> Option<Memory> {
        let number = |name| fs::read_to_string(group.join(name)).ok()?.trim().parse::<u64>().ok();
        let limit = number(self.limit)?;
        let stat = fs::read_to_string(group.join("memory.stat")).unwrap_or_default();
        let reclaimable = self.reclaimable.iter().filter_map(|name| entry(&stat, name)).sum();
        let used = number(self.usage).unwrap_or(0).saturating_sub(reclaimable);
        Some(Memory { limit, free: limit.saturating_sub(used) })
    }
}

fn entry(table: &str, name: &str) -> Option<u64> {
    table.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.next()?.parse().ok())?
    })
}

/// A size, printed for people.
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mebibytes = self.0 as f64 / f64::from(1 << 20);
        if mebibytes < 1024.0 {
            write!(f, "{mebibytes:.1} MiB")
        } else {
            write!(f, "{:.1} GiB", mebibytes / 1024.0)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MACHINE: (&str, &str) =
        ("proc/meminfo", "MemTotal:  1000 kB\nMemFree: 1 kB\nMemAvailable: 500 kB\n");

    fn check(files: &[(&str, &str)], expected: Option<(u64, u64)>) {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        assert_eq!(Memory::under(root.path()).map(|memory| (memory.limit, memory.free)), expected);
    }

    #[test]
    fn without_a_limit_the_machine_decides() {
        check(&[], None);
        let unlimited = [MACHINE, ("proc/self/cgroup", "0::/\n"), ("sys/fs/cgroup/memory.max", "max\n")];
        check(&unlimited, Some((1_024_000, 512_000)));
    }

    #[test]
    fn an_ancestors_limit_holds_and_page_cache_is_free() {
        let files = [
            MACHINE,
            ("proc/self/cgroup", "0::/pod/app\n"),
            ("sys/fs/cgroup/pod/app/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/memory.max", "9000\n"),
            ("sys/fs/cgroup/pod/memory.current", "8500\n"),
            ("sys/fs/cgroup/pod/memory.stat", "anon 2000\nshmem 500\ninactive_file 4000\nactive_file 2000\n"),
        ];
        check(&files, Some((9000, 6500)));
    }

    #[test]
    fn a_version_1_container_sees_its_group_at_the_top() {
        let files = [
            MACHINE,
            ("proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:/docker/abc\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "9000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "5000\n"),
            ("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 3000\n"),
        ];
        check(&files, Some((9000, 7000)));
    }
}
