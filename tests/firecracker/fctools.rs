//! An orchestrator that knows only Firecracker: the `fctools` crate, as it is published.

use std::fs;
use std::path::{Path, PathBuf};

use fctools::process_spawner::DirectProcessSpawner;
use fctools::runtime::tokio::TokioRuntime;
use fctools::vm::Vm;
use fctools::vm::api::VmApi;
use fctools::vm::configuration::{InitMethod, VmConfiguration, VmConfigurationData};
use fctools::vm::models::{
    BootSource, CreateSnapshot, MachineConfiguration, MetricsSystem, PmemDevice, VsockDevice,
};
use fctools::vm::shutdown::{VmShutdownAction, VmShutdownMethod};
use fctools::vm::snapshot::PrepareVmFromSnapshotOptions;
use fctools::vmm::arguments::jailer::JailerArguments;
use fctools::vmm::arguments::{VmmApiSocket, VmmArguments};
use fctools::vmm::executor::VmmExecutor;
use fctools::vmm::executor::jailed::{FlatVirtualPathResolver, JailedVmmExecutor};
use fctools::vmm::executor::unrestricted::UnrestrictedVmmExecutor;
use fctools::vmm::id::VmmId;
use fctools::vmm::installation::VmmInstallation;
use fctools::vmm::ownership::VmmOwnershipModel;
use fctools::vmm::resource::system::ResourceSystem;
use fctools::vmm::resource::{CreatedResourceType, MovedResourceType, ResourceType};

use super::guest::{Guest, boot_files};
use super::jailer;
use super::monitor::{PATIENCE, VMM};
use crate::fixture::flat_image;

crate::tests![
    it_boots_talks_snapshots_and_restores,
    it_does_all_that_in_jails
];

fn it_boots_talks_snapshots_and_restores() {
    let directory = tempfile::tempdir().unwrap();
    let executor = |name| {
        UnrestrictedVmmExecutor::new(VmmArguments::new(VmmApiSocket::Enabled(
            directory.path().join(name),
        )))
    };
    let paths = Paths {
        host: directory.path(),
        monitor: directory.path(),
    };
    run(
        paths,
        executor,
        InitMethod::ViaApiCalls,
        VmmOwnershipModel::Shared,
    );
}

fn it_does_all_that_in_jails() {
    let directory = tempfile::tempdir().unwrap();
    let executor = |name| {
        let jail =
            JailerArguments::new(VmmId::new(name).unwrap()).chroot_base_dir(directory.path());
        let jail = if name == "copy" {
            jail.daemonize().exec_in_new_pid_ns()
        } else {
            jail
        };
        JailedVmmExecutor::new(
            VmmArguments::new(VmmApiSocket::Enabled("/api".into())),
            jail,
            FlatVirtualPathResolver,
        )
    };
    let paths = Paths {
        host: directory.path(),
        monitor: Path::new("/"),
    };
    run(
        paths,
        executor,
        InitMethod::ViaJsonConfiguration("/config".into()),
        VmmOwnershipModel::Downgraded {
            uid: 4242,
            gid: 4242,
        },
    );
}

/// Where files go, as the host names that and as the monitor does.
struct Paths<'a> {
    host: &'a Path,
    monitor: &'a Path,
}

fn run<E: VmmExecutor>(
    paths: Paths<'_>,
    executor: impl Fn(&'static str) -> E,
    init_method: InitMethod,
    ownership_model: VmmOwnershipModel,
) {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    let _entered = runtime.enter();
    let mut resources = ResourceSystem::new(DirectProcessSpawner, TokioRuntime, ownership_model);
    let data = configuration(&paths, &mut resources);
    let installation = VmmInstallation::new(VMM, &jailer::program(), VMM);
    let kill = || {
        [VmShutdownAction {
            method: VmShutdownMethod::Kill,
            timeout: Some(PATIENCE),
            graceful: false,
        }]
    };
    let vsock = paths.monitor.join("vsock");

    runtime.block_on(async {
        let configuration = VmConfiguration::New { init_method, data };
        let mut vm = Vm::prepare(executor("source"), resources, installation, configuration)
            .await
            .unwrap();
        vm.start(PATIENCE).await.unwrap();
        Guest::at(&vm.resolve_effective_path(&vsock)).sh("echo kept > /tmp/file");
        assert!(
            vm.get_firecracker_version()
                .await
                .unwrap()
                .starts_with("1.16.")
        );
        assert_eq!(
            vm.get_machine_configuration().await.unwrap().mem_size_mib,
            96
        );

        vm.pause().await.unwrap();
        assert!(vm.get_info().await.unwrap().is_paused);
        let mut produced = |name| {
            vm.get_resource_system_mut()
                .create_resource(paths.monitor.join(name), ResourceType::Produced)
                .unwrap()
        };
        let request = CreateSnapshot {
            snapshot_type: None,
            snapshot: produced("state"),
            mem_file: produced("memory"),
        };
        let snapshot = vm.create_snapshot(request).await.unwrap();
        vm.resume().await.unwrap();
        vm.flush_metrics().await.unwrap();
        let metrics =
            fs::read_to_string(vm.resolve_effective_path(paths.monitor.join("metrics"))).unwrap();
        assert!(metrics.contains("\"full_create_snapshot\""));

        let options = PrepareVmFromSnapshotOptions {
            executor: executor("copy"),
            process_spawner: DirectProcessSpawner,
            runtime: TokioRuntime,
            moved_resource_type: MovedResourceType::HardLinkedOrCopied,
            ownership_model,
            track_dirty_pages: None,
            resume_vm: Some(true),
            network_overrides: Vec::new(),
        };
        let mut copy = snapshot.prepare_vm(&mut vm, options).await.unwrap();
        vm.shutdown(kill()).await.unwrap();
        fs::remove_file(vm.resolve_effective_path(&vsock)).unwrap();
        copy.start(PATIENCE).await.unwrap();
        assert_eq!(
            Guest::at(&copy.resolve_effective_path(&vsock)).sh("cat /tmp/file"),
            "kept"
        );
        copy.shutdown(kill()).await.unwrap();
    });
}

fn configuration(
    paths: &Paths<'_>,
    resources: &mut ResourceSystem<DirectProcessSpawner, TokioRuntime>,
) -> VmConfigurationData {
    let files = boot_files();
    // fctools changes the owner of what it links into a jail, so it gets copies.
    let own = |name: &str| paths.host.join(name);
    let is_jailed = paths.host != paths.monitor;
    let copy = |path: PathBuf, name| {
        if is_jailed {
            fs::copy(path, own(name)).map(|_| own(name)).unwrap()
        } else {
            path
        }
    };
    fs::write(own("initramfs"), files.initramfs).unwrap();
    let mut add = |path, kind| resources.create_resource(path, kind).unwrap();
    let moved = ResourceType::Moved(MovedResourceType::HardLinkedOrCopied);
    VmConfigurationData {
        boot_source: BootSource {
            kernel_image: add(copy(files.kernel, "kernel"), moved),
            boot_args: Some(files.command_line),
            initrd: Some(add(own("initramfs"), moved)),
        },
        drives: Vec::new(),
        pmem_devices: vec![PmemDevice {
            id: "root".into(),
            block: add(copy(flat_image(), "image"), moved),
            root_device: None,
            read_only: Some(true),
        }],
        machine_configuration: MachineConfiguration {
            vcpu_count: 1,
            mem_size_mib: 96,
            smt: None,
            track_dirty_pages: None,
            huge_pages: None,
        },
        cpu_template: None,
        network_interfaces: Vec::new(),
        balloon_device: None,
        vsock_device: Some(VsockDevice {
            guest_cid: 3,
            uds: add(paths.monitor.join("vsock"), ResourceType::Produced),
        }),
        logger_system: None,
        metrics_system: Some(MetricsSystem {
            metrics: add(
                paths.monitor.join("metrics"),
                ResourceType::Created(CreatedResourceType::File),
            ),
        }),
        memory_hotplug_configuration: None,
        mmds_configuration: None,
        entropy_device: None,
    }
}
