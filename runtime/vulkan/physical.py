"""The Vulkan instance, and the features and limits of each physical device."""

from __future__ import annotations

import functools

from lazyml.errors import DeviceError, NoDeviceError
from lazyml.ir import dtypes
from lazyml.ir.capabilities import Capabilities, MatrixUnit
from lazyml.runtime import settings, vendors
from lazyml.runtime.device import DeviceInfo, DeviceKind
from lazyml.runtime.vulkan import api, dialect, moltenvk
from lazyml.runtime.vulkan.advice import for_driver
from lazyml.runtime.vulkan.api import NULL, Handle, ffi, lib, new
from lazyml.runtime.vulkan.memory_types import tensor_bytes

VULKAN_1_2, VULKAN_1_3 = (1 << 22 | minor << 12 for minor in (2, 3))
_KINDS: dict[int, DeviceKind] = {1: "integrated", 2: "discrete", 3: "virtual"}

#: MoltenVK is only listed for programs that accept drivers that are not fully conformant.
_PORTABILITY = "VK_KHR_portability_enumeration"
MATRIX = "VK_KHR_cooperative_matrix"
MATRIX_2 = "VK_NV_cooperative_matrix2"
BFLOAT16 = "VK_KHR_shader_bfloat16"
_ATOMIC_FLOAT = "VK_EXT_shader_atomic_float"
_STATISTICS = "VK_KHR_pipeline_executable_properties"
#: The structure type of each extension's features. The `vulkan` package lacks some of the structs.
_FEATURES = {
    MATRIX: 1000506000,
    MATRIX_2: 1000593000,
    BFLOAT16: 1000141000,
    _ATOMIC_FLOAT: 1000260000,
    _STATISTICS: 1000269000,
}
#: Mesa's driver for Apple GPUs, which gives Mesa's number for the vendor's.
_HONEYKRISP = 26
_COMPONENT_TYPES = {0: dtypes.float16, 1000141000: dtypes.bfloat16}


def _extension_names(function: Handle, *arguments: Handle) -> set[str]:
    listed = api.listing(function, "VkExtensionProperties", *arguments)
    return {api.text(extension.extensionName) for extension in listed}


@functools.cache
def _instance_extensions() -> list[str]:
    wanted = {_PORTABILITY, *moltenvk.prepare()}
    return sorted(wanted & _extension_names(lib.vkEnumerateInstanceExtensionProperties, NULL))


@functools.cache
def _instance() -> Handle:
    wanted = _instance_extensions()
    extensions, _strings = api.names(wanted)
    chained, _parts = moltenvk.settings() if moltenvk.SETTINGS in wanted else (NULL, [])
    application = new("VkApplicationInfo", apiVersion=VULKAN_1_3)
    info = new(
        "VkInstanceCreateInfo",
        pNext=chained,
        flags=_PORTABILITY in wanted,
        pApplicationInfo=application,
        enabledExtensionCount=len(wanted),
        ppEnabledExtensionNames=extensions,
    )
    instance = ffi.new("VkInstance*")
    api.check(lib.vkCreateInstance(info, NULL, instance), "start")
    return instance[0]


@functools.cache
def physical_devices() -> list[PhysicalDevice]:
    try:
        handles = api.listing(lib.vkEnumeratePhysicalDevices, "VkPhysicalDevice", _instance())
    except DeviceError as error:
        raise NoDeviceError(f"no Vulkan driver was found. {for_driver()} ({error})") from error
    found = [PhysicalDevice(handle, number) for number, handle in enumerate(handles)]
    usable = [device for device in found if device.is_usable]
    if not usable:
        seen = ", ".join(device.info.model for device in found) or "none"
        raise NoDeviceError(
            f"no device has Vulkan 1.2 with buffer addresses (found: {seen}). {for_driver()}"
        )
    return usable


class PhysicalDevice:
    """A VkPhysicalDevice with its queried properties and features."""

    def __init__(self, handle: Handle, number: int) -> None:
        self.handle = handle
        self.properties = new("VkPhysicalDeviceProperties")
        lib.vkGetPhysicalDeviceProperties(handle, self.properties)
        self.limits = self.properties.limits
        self.memory = new("VkPhysicalDeviceMemoryProperties")
        lib.vkGetPhysicalDeviceMemoryProperties(handle, self.memory)
        kind = _KINDS.get(self.properties.deviceType, "software")
        self.info = DeviceInfo(
            "vulkan",
            number,
            api.text(self.properties.deviceName),
            kind,
            tensor_bytes(self.memory, kind),
        )
        self.is_usable = self.properties.apiVersion >= VULKAN_1_2
        if self.is_usable:
            self._query()
            required = (self.features12.bufferDeviceAddress, self.features12.timelineSemaphore)
            self.is_usable = all(required) and self.queue_family is not None

    def _query(self) -> None:
        offered = _extension_names(lib.vkEnumerateDeviceExtensionProperties, self.handle, NULL)
        self.is_1_3 = self.properties.apiVersion >= VULKAN_1_3
        self._query_properties(offered)
        self.vendor = vendors.vendor_of(self.properties.vendorID, self.info.kind == "software")
        if self.properties12.driverID == _HONEYKRISP:
            self.vendor = vendors.APPLE

        #: Why the matrix units that the driver offers are left alone, if they are.
        self.why_no_matrix_units = self._why_no_matrix_units() if MATRIX in offered else None
        if self.why_no_matrix_units:
            offered -= {MATRIX, MATRIX_2, BFLOAT16}
        # The templates' sizes were measured with this driver, and no smaller ones are wanted.
        if self.properties12.driverID == lib.VK_DRIVER_ID_NVIDIA_PROPRIETARY:
            offered -= {_STATISTICS}
        self._query_features(offered)
        # Intel's driver has a part of this extension, and turning it on limits all tiles' sizes.
        if MATRIX_2 in offered - self.matrix_extensions:
            self._query_features(offered - {MATRIX_2})
        self._query_queues()

    def _query_properties(self, offered: set[str]) -> None:
        self.properties11, self.properties12, self.properties13 = (
            new(f"VkPhysicalDeviceVulkan1{minor}Properties") for minor in (1, 2, 3)
        )
        versions = [self.properties11, self.properties12, *[self.properties13] * self.is_1_3]
        self._cores = {
            name: api.untyped(structure_type)
            for name, structure_type in (
                ("VK_NV_shader_sm_builtins", 1000154001),
                ("VK_AMD_shader_core_properties2", 1000227000),
            )
            if name in offered
        }
        head = new("VkPhysicalDeviceProperties2")
        lib.vkGetPhysicalDeviceProperties2(
            self.handle, api.chain([head, *versions, *self._cores.values()])
        )

    def _why_no_matrix_units(self) -> str | None:
        if settings.text("MATRIX_UNITS"):
            return None if settings.level("MATRIX_UNITS") else "LAZYML_MATRIX_UNITS turns them off"
        need = self.vendor.matrix_units_need
        if need and getattr(self.properties13, need[0]) < need[1]:
            return "plain code is faster on this generation; LAZYML_MATRIX_UNITS=1 tries them"
        return None

    def _query_features(self, offered: set[str]) -> None:
        self.extensions = sorted(offered & {*_FEATURES, "VK_KHR_portability_subset"})
        self.features = new("VkPhysicalDeviceFeatures2")
        self.features11, self.features12, self.features13 = (
            new(f"VkPhysicalDeviceVulkan1{minor}Features") for minor in (1, 2, 3)
        )
        self._extension_features = {n: api.untyped(t) for n, t in _FEATURES.items() if n in offered}
        versions = [self.features11, self.features12, *[self.features13] * self.is_1_3]
        api.chain([self.features, *versions, *self._extension_features.values()])
        lib.vkGetPhysicalDeviceFeatures2(self.handle, self.features)
        # The device is created with all that it has, but for checks that kernels never need.
        self.features.features.robustBufferAccess = self.features13.robustImageAccess = 0
        self.features12.bufferDeviceAddressCaptureReplay = 0
        if MATRIX in offered:
            self._extension_features[MATRIX][5] = 0  # cooperativeMatrixRobustBufferAccess

    def _query_queues(self) -> None:
        families = api.listing(
            lib.vkGetPhysicalDeviceQueueFamilyProperties, "VkQueueFamilyProperties", self.handle
        )
        # Compute-only families first: matrix kernels ran up to 1.45 times faster there (H200).
        computing = [n for n, f in enumerate(families) if f.queueFlags & lib.VK_QUEUE_COMPUTE_BIT]
        computing.sort(key=lambda n: families[n].queueFlags & lib.VK_QUEUE_GRAPHICS_BIT)
        self.queue_family = computing[0] if computing else None
        self.timestamp_bits = families[computing[0]].timestampValidBits if computing else 0

    def _has(self, extension: str, *features: int) -> bool:
        """Whether an extension's features, by their position in its struct, are all present."""
        words = self._extension_features.get(extension)
        return words is not None and all(words[4 + feature] for feature in features)

    @property
    def matrix_extensions(self) -> set[str]:
        """The matrix extensions for which the device has every feature that kernels use."""
        needs = {MATRIX: [0], MATRIX_2: [1, 2, 3, 4], BFLOAT16: [0, 2]}
        usable = self._has_narrow_storage and self.features12.vulkanMemoryModel
        usable = usable and self._halves == "exact"  # nothing can mend what tiles convert
        found = {name for name, features in needs.items() if self._has(name, *features)}
        return found if usable and MATRIX in found and self.subgroup_size > 1 else set()

    @property
    def configures_moltenvk(self) -> bool:
        return moltenvk.SETTINGS in _instance_extensions()

    @property
    def reports_statistics(self) -> bool:
        return self._has(_STATISTICS, 0)

    @property
    def sets_subgroup_size(self) -> bool:
        compute = self.properties13.requiredSubgroupSizeStages & lib.VK_SHADER_STAGE_COMPUTE_BIT
        return bool(compute and self.features13.subgroupSizeControl)

    @property
    def subgroup_size(self) -> int:
        """The subgroup size that kernels may rely on.

        It is 1 unless subgroups can shuffle and vote, and are known to be full and all of one size.
        """
        eleven, thirteen = self.properties11, self.properties13
        if not (
            eleven.subgroupSupportedOperations & lib.VK_SUBGROUP_FEATURE_SHUFFLE_BIT
            and eleven.subgroupSupportedOperations & lib.VK_SUBGROUP_FEATURE_VOTE_BIT
            and eleven.subgroupSupportedStages & lib.VK_SHADER_STAGE_COMPUTE_BIT
            and self.features13.computeFullSubgroups
        ):
            return 1
        least, most = thirteen.minSubgroupSize, thirteen.maxSubgroupSize
        if self.sets_subgroup_size:
            return int(max(least, min(self.vendor.subgroup_size, most)))
        return eleven.subgroupSize if least == most or self.vendor.has_one_subgroup_size else 1

    def _matrix_units(self, extensions: set[str]) -> tuple[MatrixUnit, ...]:
        if MATRIX not in extensions:
            return ()
        address = lib.vkGetInstanceProcAddr(
            _instance(), b"vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
        )
        function = ffi.cast("int(*)(void*, uint32_t*, void*)", address)
        listed = api.listing(function, "VkCooperativeMatrixPropertiesKHR", self.handle)
        units = [
            MatrixUnit(_COMPONENT_TYPES[row.AType], row.MSize, row.NSize, row.KSize)
            for row in listed
            if row.AType == row.BType
            and row.AType in _COMPONENT_TYPES
            and row.CType == row.ResultType == lib.VK_COMPONENT_TYPE_FLOAT32_KHR
            and row.scope == lib.VK_SCOPE_SUBGROUP_KHR
            and {row.MSize, row.NSize, row.KSize} <= {8, 16}
        ]
        units = [unit for unit in units if unit.dtype is dtypes.float16 or BFLOAT16 in extensions]
        return tuple(sorted(units, key=lambda unit: -unit.rows * unit.columns * unit.depth))

    @property
    def _has_narrow_storage(self) -> bool:
        storage = (
            self.features12.storageBuffer8BitAccess and self.features11.storageBuffer16BitAccess
        )
        return bool(storage and self.features12.shaderFloat16)

    @property
    def _halves(self) -> dialect.Halves:
        return dialect.halves(self.properties12, self.features12)

    def _compute_units(self) -> int:
        if "VK_NV_shader_sm_builtins" in self._cores:
            return int(self._cores["VK_NV_shader_sm_builtins"][4])
        if "VK_AMD_shader_core_properties2" in self._cores:
            return int(self._cores["VK_AMD_shader_core_properties2"][5])
        return {"discrete": 32, "software": 2}.get(self.info.kind, 8)

    def capabilities(self, matrix_extensions: set[str]) -> Capabilities:
        """What kernels may use, given the matrix extensions that the compiler also knows."""
        limits, units = self.limits, self._matrix_units(matrix_extensions)
        core = self.features.features
        has_doubles = core.shaderFloat64 and core.shaderInt64
        llvmpipe = self.properties12.driverID == lib.VK_DRIVER_ID_MESA_LLVMPIPE
        # Workgroup scope, and tensor addressing.
        has_workgroup_tiles = MATRIX_2 in matrix_extensions and self._has(MATRIX_2, 0, 5)
        threads = min(
            limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0], 1024
        )
        if self.sets_subgroup_size and self.subgroup_size > 1:
            threads = min(
                threads, self.properties13.maxComputeWorkgroupSubgroups * self.subgroup_size
            )
        return Capabilities(
            dtypes=frozenset(dtypes.ALL) - (set() if has_doubles else {dtypes.float64}),
            emulated=self.info.kind == "software",
            compute_units=self._compute_units(),
            max_workgroup_size=threads,
            max_workgroups=limits.maxComputeWorkGroupCount[0],
            max_shared_bytes=limits.maxComputeSharedMemorySize,
            registers=self.vendor.registers,
            workgroup_registers=self.vendor.workgroup_registers,
            max_bindings=64,  # addresses have no limit of their own
            # Drivers work out an element's offset from its buffer's address in 32 bits.
            max_buffer_bytes=min(self.properties11.maxMemoryAllocationSize, (1 << 32) - 256),
            max_loop_iterations=65535 if llvmpipe else None,
            narrow_storage=self._has_narrow_storage,
            half_conversion=self._halves != "none",
            flushes_halves=self._halves == "flushing",
            wide_integers=bool(core.shaderInt64),
            subgroup_size=self.subgroup_size,
            float_atomics=self._has(_ATOMIC_FLOAT, 1),
            wide_atomics=bool(core.shaderInt64 and self.features12.shaderBufferInt64Atomics),
            matrix_units=units,
            tile_functions=MATRIX_2 in matrix_extensions,
            # Mesa 26.2 splits a tile into units, and reduces only the top row of units correctly.
            # The pass that does it is common to Mesa's drivers.
            tall_reductions="Mesa" not in api.text(self.properties12.driverInfo),
            workgroup_tiles=frozenset(unit.dtype for unit in units if has_workgroup_tiles),
        )
